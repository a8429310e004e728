"""The words in which replies report on themselves. `reports` decides where each one counts."""

import re

from onceward.heal.rules.words import vocabulary

ERRORS = vocabulary("error err errno errcode errmsg errorcode fault exception failure problem")
SUCCESS = vocabulary("success succeeded successful ok")
GOOD = SUCCESS | vocabulary("""
    confirmed measured known passed sync ready finalized finished valid complete found fresh reliable
    accurate healthy final exact authoritative consistent trusted exist matched synced calibrated current
    usable reachable realtime
""")
# These are about data wherever they stand.
GRAVE = vocabulary("""
    error errored stale outdated degraded timeout timedout timed unreachable corrupt corrupted truncated
    partial incomplete unreliable inconsistent throttled bogus faulty fault malfunction outage overflow
    overflowed saturated clamped
""")
FAILED = vocabulary("""
    fail failed failure fault exception fatal nok ko denied declined rejected refused unauthorized forbidden
    servfail nxdomain unsuccessful aborted notfound invalid
""")
# These may be the ordinary state of some other thing in the reply.
DOUBTFUL = vocabulary("""
    unavailable missing omitted skipped suspect bad offline down disconnected fallback placeholder dummy
    mock mocked fake synthetic simulated sandbox defaulted estimate estimated approximate approximated
    approx provisional preliminary imputed interpolated extrapolated indicative unverified unconfirmed
    uncalibrated ambiguous mismatch conflict redacted masked suppressed withheld sampled capped clipped
    expired superseded obsolete deleted voided void retracted revoked reversed invalidated exceeded
    unsupported lagging inverted hidden substitute substituted nearest fuzzy guessed inferred predicted
    projected rounded stub restricted tentative tbd tba postponed tombstone example maintenance preview dry
    unsynced desynced
""")
ENDED = vocabulary("cancelled canceled withdrawn")
LEFT_OUT = vocabulary("missing unreachable unavailable omitted stale")
RECHECK = vocabulary(
    "recheck refresh revalidation revalidate resync recalculation reprice repricing calibration"
)
SOUND = vocabulary("synced synchronized calibrated reliable accurate fresh healthy trusted valid ok")
NOT_READY = vocabulary(
    "computing calculating loading indexing syncing recalculating warming initializing calibrating"
)
CHOSEN = vocabulary("""
    requested selected select included returned expanded changed updated modified editable required
    available sort sortable searchable filterable indexed verified custom read readonly locked
""")
NEVER_GOOD = vocabulary("""
    stale outdated degraded placeholder fallback defaulted dummy mock mocked unreliable corrupt corrupted
    simulated synthetic
""")
BAD_FLAGS = GRAVE | FAILED | DOUBTFUL | ENDED | vocabulary("test demo sample limited unknown")
OF_ANYTHING = GRAVE - {"partial", "incomplete", "error"} | NOT_READY | {"expired", "invalid"}
UNFINISHED = vocabulary("pending processing queued progress running unknown warning warn maintenance retry")
STATES = vocabulary("""
    status state result outcome code quality qc health freshness severity level flag validity ack condition
    mode source type completeness accuracy confidence reliability cache rcode validation integrity
    environment match
""")
STATUS = vocabulary("status state result outcome ack")
CODES = vocabulary("code status result ret rc cod retcode")
WARNINGS = vocabulary("warning warn caveat")
NOTES = WARNINGS | vocabulary("""
    message msg note notice notification info information detail reason remark disclaimer hint advisory
    footnote issue alert banner
""")
PROSE = NOTES | vocabulary("description text comment title summary")
NOTE_BLOCKS = (NOTES | STATUS) - {"detail", "info", "information"}
CHECKS = vocabulary("last refresh checksum signature run applied time date")
NEGATIONS = vocabulary("no not non without zero")
MOVED = re.compile(
    r"((superseded|replaced) by|(merged|moved|redirected|migrated) (in)?to|duplicate of)( \w+)?"
)
AMENDED = vocabulary("correction errata erratum override overridden rescheduled redirect restatement")
SHORTFALL = vocabulary("coverage completeness confidence lag responded responding successful reporting")
SETTINGS = vocabulary("allow allowed can support on if max include ignore enable enabled margin rate")
FINE = re.compile(r"0*|[12]0{2,5}|20[0-4]|ok|succe(ss|ssful|eded)|none|null|false|noerrors?|n/a|-")
TROUBLE = re.compile(
    r"\b(stale|out.?of.?date|outdated|partial(?! refund| pay)|incomplete|truncated|degraded|unavailable"
    r"|unreachable|timed? ?out|fail(ed|ure|ing)|errors?|invalid|unable to|could ?n.t|could not|cannot be"
    r"|did not respond|not (be )?(found|available|valid|current|accurate|reliable|final|included|responding"
    r"|verified|supported|applied|recogni[sz]ed|up.to.date)|no (data|results?|match|records?)|fall(ing )?back"
    r"|fell back|placeholder|dummy|mock|simulated|(sample|test|demo|cached|default|estimated) (data|values?"
    r"|results?|copy|response|rates?|prices?)|defaults|last.known|inaccurate|unreliable|omitted|offline|outage"
    r"|exceeded|superseded|corrupt\w*|do not (use|rely)|has expired"
    r"|out of sync|data is delayed|try again|provisional|preliminary|illustrat\w+"
    r"|(are|is an) (estimates?|approximate)|not yet (updated|synced|available|calculated)"
    r"|only the first|may be (missing|wrong))\b"
)
HARMLESS_PHRASE = re.compile(
    r"\b(no|without|0|zero) (\w+ )?(errors?|failures?|failed|outages?)|\berrors? (and|or) omissions"
    r"|\b(will|scheduled|planned|upcoming)\b[^.;]{0,200}"
)
HOUSEKEEPING = re.compile(
    r"deprecat|sunset|retire|end.of.life|upgrade|migrat|(new|newer|api) version|will be|scheduled|planned"
    r"|upcoming|rate.?limit|quota|credits|api.key|token expires|beta|terms|attribution|test mode|charset"
)
OF_DATA = re.compile(r"data|values?|results?|figures?|readings?|cache|upstream|stale|placeholder|defaults")
LIFETIMES = ("ttl", "max_age", "maxAge", "ttl_seconds", "max_age_seconds", "ttlSeconds", "maxAgeSeconds")
