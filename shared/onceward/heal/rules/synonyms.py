"""Words that APIs use for one thing. They are grounds to refuse a reply, never to read it."""

from collections.abc import Iterable

from onceward.heal.rules.words import vocabulary

_GROUPS = """
    phone telephone tel mobile cell msisdn; email mail; zip postal postcode zipcode; state province region
    apartment apt suite flat line2; city town locality municipality; country nation; website homepage
    location venue place room address where site; company organization organisation employer org business firm
    owner assignee assigned agent handler responsible rep; manager supervisor boss lead; author creator writer
    vendor supplier seller merchant; customer client buyer purchaser; driver courier rider chauffeur
    doctor physician practitioner clinician prescriber; teacher instructor tutor lecturer professor
    attendee guest participant invitee member; recipient receiver beneficiary payee consignee
    sender payer
    surname family lastname; birth dob birthday born; gender sex; nickname alias handle; language locale lang
    title role position designation headline subject; department dept division team
    quantity qty; price pricing cost fare tariff rate; fee charge commission surcharge; tax vat gst duty
    discount rebate coupon promo promotion markdown saving voucher off; currency ccy; tip gratuity
    refund refunded reimbursed; deposit prepayment downpayment bond; deductible excess; copay copayment
    salary pay wage compensation remuneration; bonus incentive; shipping freight postage; interest apr yield
    limit cap maximum max ceiling; minimum min floor; rating score star grade mark; rank ranking
    size area surface footage; weight mass; distance mileage odometer range; duration runtime length elapsed
    height altitude elevation; speed velocity pace; temperature temp; battery batt soc power; rain precip
    dose dosage strength; calorie kcal energy; capacity occupancy; stock inventory availability
    expire expiry expiration expired until end lapse thru; due deadline; start begin since commence effective
    cancel cancelled canceled cancellation terminated termination voided; eta arrival; delay late
    completed finished closed resolved done ended; paid settled; sent dispatched shipped
    note comment remark memo instruction; description summary synopsis abstract overview blurb; reason cause
    tag label keyword topic; category genre classification; caption subtitle; attachment file document
    image photo picture avatar thumbnail cover artwork poster; color colour; brand make manufacturer
    tracking waybill awb consignment; carrier shipper; barcode ean upc gtin; plate registration
    reference ref confirmation pnr locator; gate stand door; platform track bay; seat berth
    modified updated changed edited; gain ascent climb; worked timesheet attendance
    active force enabled; started start
    priority urgency severity preference; plan tier; version revision release
    publisher imprint; amenity facility
"""
_AKIN: dict[str, frozenset[str]] = {}
for _group in map(vocabulary, _GROUPS.replace("\n", ";").split(";")):
    _AKIN |= {word: _AKIN.get(word, frozenset()) | _group for word in _group}


def of(words: Iterable[str]) -> frozenset[str]:
    """The words, with all that may mean the same."""
    return frozenset(each for word in words for each in _AKIN.get(word, (word,)))
