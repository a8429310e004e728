"""ISO 4217's codes, and how many decimals each currency has."""

import re

CODES = frozenset(
    re.findall(
        r"\w+",
        """
    AED AFN ALL AMD ANG AOA ARS AUD AWG AZN BAM BBD BDT BGN BHD BIF BMD BND BOB BRL BSD BTN BWP BYN BZD CAD
    CDF CHF CLP CNH CNY COP CRC CUP CVE CZK DJF DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP GEL GHS GIP GMD GNF
    GTQ GYD HKD HNL HTG HUF IDR ILS INR IQD IRR ISK JMD JOD JPY KES KGS KHR KMF KPW KRW KWD KYD KZT LAK LBP
    LKR LRD LSL LYD MAD MDL MGA MKD MMK MNT MOP MRU MUR MVR MWK MXN MYR MZN NAD NGN NIO NOK NPR NZD OMR PAB
    PEN PGK PHP PKR PLN PYG QAR RON RSD RUB RWF SAR SBD SCR SDG SEK SGD SHP SLE SOS SRD SSP STN SVC SYP SZL
    THB TJS TMT TND TOP TRY TTD TWD TZS UAH UGX USD UYU UZS VES VND VUV WST XAF XCD XCG XOF XPF YER ZAR ZMW
    ZWG BTC ETH USDC USDT GBX
    """,
    )
)
COMMON = frozenset(
    re.findall(r"\w+", "USD EUR GBP JPY CHF CAD AUD NZD CNY INR BRL MXN SEK NOK DKK PLN SGD HKD")
)
"""No word, airport or unit is spelled like one of these, so they are currencies wherever they stand."""

_DECIMALS = dict.fromkeys(re.findall(r"\w+", "BHD IQD JOD KWD LYD OMR TND"), 3)
_DECIMALS |= dict.fromkeys(re.findall(r"\w+", "BIF CLP DJF GNF JPY KMF KRW PYG RWF VND VUV XAF XOF XPF"), 0)
# Payment providers disagree with ISO, and with each other, about these.
_DISPUTED = ("ISK", "UGX", "IDR", "CVE", "MGA", "BTC", "ETH", "USDC", "USDT", "GBX")
_NUMERIC = {"840": "USD", "978": "EUR", "826": "GBP", "392": "JPY", "756": "CHF", "124": "CAD", "036": "AUD"}
_NAMES = {"€": "EUR", "euro": "EUR", "euros": "EUR", "£": "GBP", "sterling": "GBP", "₹": "INR", "yen": "JPY"}
_NAMES |= {"us$": "USD", "us dollar": "USD", "us dollars": "USD", "c$": "CAD", "ca$": "CAD", "a$": "AUD"}
_NAMES |= {
    "canadian dollars": "CAD",
    "australian dollars": "AUD",
    "r$": "BRL",
    "¥": "JPY",
    "gbp pence": "GBX",
}


def decimals(code: str) -> int | None:
    return None if code in _DISPUTED else _DECIMALS.get(code, 2)


def named(label: str, *, expected: bool) -> str | None:
    """The code for a label. Where a currency is `expected`, "all" and "978" are currencies too."""
    if label == "GBp":  # how exchanges write pence
        return "GBX"
    if label.upper() in (CODES if expected else COMMON):
        return label.upper()
    return _NAMES.get(label.lower()) or (_NUMERIC.get(label.zfill(3)) if expected else None)
