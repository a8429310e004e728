"""Finds secrets in text by their look, or by the name in front of them.

The text may be hostile, so the time must be linear. Every repeat here is bounded, or ends where the next
match could begin, or is consumed once it has been read.
"""

import re
from collections.abc import Iterator

from onceward.util.redaction.names import HIDDEN, holds_secret, is_secret_name

_TOKENS = (
    r"[sr]k_(?:live|test)_\w{8,}+|whsec_[\w+/=]{16,}+|(?:pi|seti)_[A-Za-z0-9]{8,40}_secret_\w++",  # Stripe
    r"sk-(?=[\w-]{0,60}[A-Z0-9])(?:(?:proj|ant|or|svcacct|admin)-[\w-]{16}|[A-Za-z0-9]{20})[\w-]*+",  # models
    r"(?:gh[pousr]|github_pat|hf|gsk|npm|lsv2_pt|lsv2_sk|shpat|shpss|dop_v1)_[A-Za-z0-9]{20}\w*+",
    r"(?:glpat|xox[abeprs]|xapp|tvly|xai|pplx|GOCSPX)-(?=[\w-]{0,60}[A-Z0-9])[\w-]{16,}+|pypi-AgE[\w-]++",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{30,}+|ya29\.[\w.-]{20,}+",  # AWS and Google
    r"SG\.[\w-]{16,40}\.[\w-]{16,}+",  # SendGrid
    r"eyJ[\w-]{8,}+\.[\w-]{8,}+(?:\.[\w-]*+)*+",  # a JSON web token
)
_WEBHOOKS = (
    r"hooks\.slack\.com/(?:services|workflows|triggers|actions|commands)/",
    r"discord(?:app)?\.com/api/(?:v\d\d?/)?webhooks/",
    r"hooks\.zapier\.com/hooks/|\.webhook\.office\.com/|outlook\.office\.com/webhook/",
    r"api\.telegram\.org/(?:file/)?bot",
    r"/(?:web)?hooks?/(?=[\w-]{24})(?=[A-Za-z_-]{0,24}\d)",
)
# In each of these, the one group that matches is the secret.
_SHAPES = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----((?:[^-]|-(?!----))++)",
        r"://([^/\s?\"<>]{1,1000})@",
        r"://([\w.%+-]{0,100}+:(?!\d{1,5}(?![\w@]))[^\s@\"<>]{1,200}+)@",  # a password that was not escaped
        r"\b(?:Digest|OAuth|AWS4-HMAC-SHA256) (\w{1,30}=[^\r\n']++)",
        rf"(?:{'|'.join(_WEBHOOKS)})([\w/@:%-]++)",
        rf"(?:(?<![\w-])|(?<=\\[nt])|(?<=%3D)|(?<=%20))({'|'.join(_TOKENS)})",
        r"\b[Bb]earer(?: |%20)(?![A-Za-z][a-z]{0,19}\.?(?![\w.~+/=-]))([\w.~+/=-]{6,}+)",
        # HTTP clients quote a header that they refuse, without its name. A key's trailing newline does that.
        r"(?:Illegal|Invalid) header value:? b?['\"]([^'\"]++)",
        r"character\(s\) in header value: b?['\"]([^'\"]++)",
        r"\bBasic (?=[a-zA-Z][a-z]{0,8}[A-Z0-9])((?:[A-Za-z0-9+/]{4}){3,}+[A-Za-z0-9+/=]*+)",
        r"(?i:%3F|%26)(?i:key|sig|(?:api_?|access_)(?:key|token)|token|password)%3[Dd]((?:(?!%26)[\w%.~-])++)",
    )
]
_NAMED = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]{2,100}+)(?:
        (?P<gap>(?:\\{0,7}["'])?\]?[ ]{0,3}(?:=>|[:=])[ ]{0,3})
        | (?P<pair>["'],[ ]?)(?=b?["'])
        | (?P<tag>>)
    ) | (?<![\w-])(?P<option>--[\w-]{2,100}+)[ ](?!-)""",
    re.VERBOSE | re.ASCII,
)
_OPENING = re.compile(r"""b?(\\{0,7}["'])""")
_QUOTED = {quote: re.compile(rf"(?:[^\\\n{quote}]|\\.)*+") for quote in "\"'"}
_GROUP = re.compile(r"\[[^\[\]]*+\]|\{[^{}]*+\}|\([^()]*+\)")
_BARE = re.compile(r"""(?:(?i:bearer|basic|token|bot|apikey) )?[^\s"'`\\&;,|<>()\[\]{}]*+""")
_PARAMETER = re.compile(r"""[^\s"'`\\&#<>()]*+""")
_COOKIES = re.compile(r"""[^\s=;"']{1,100}+=[^\r\n"'\\]*+""")
# These are secrets in a URL only. The number is the shortest value that counts.
_URL_NAMES = {"key": 1, "sig": 1, "signature": 1, "token": 1, "auth": 1, "pass": 1, "appid": 16, "code": 16}
_WORD = re.compile(r"[A-Za-z][a-z]{0,19}[.:!?]?|[A-Z]\w*(?:Error|Exception):?|HTTP|\$[A-Za-z_]*|\*+")
_CODE = re.compile(r"[A-Za-z_.]+")


def without_patterns(text: str) -> str:
    parts, done = [], 0
    for start, end in sorted(spans(text)):
        if start >= done:
            parts += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join([*parts, text[done:]]) if parts else text


def spans(text: str) -> Iterator[tuple[int, int]]:
    """Where the secrets start and end. They may overlap."""
    if len(text) < 5:
        return
    for shape in _SHAPES:
        for found in shape.finditer(text):
            yield found.span(1)
    at = 0
    while named := _NAMED.search(text, at):
        at = named.end()
        if span := _value_after(named, text):
            yield span
            at = span[1]


def _value_after(named: re.Match[str], text: str) -> tuple[int, int] | None:
    name, at = named["name"] or named["option"], named.end()
    before = text[max(named.start() - 5, 0) : named.start()]
    if named["gap"] == "=" and before.endswith(("?", "&", "&amp;")):
        shortest = _URL_NAMES.get(name.lower().removeprefix("x-amz-").removeprefix("x-goog-"))
        if shortest or is_secret_name(name):
            end = _end(_PARAMETER, text, at)
            if end > at:
                return (at, end) if end - at >= (shortest or 1) else None
    if not is_secret_name(name) or text.startswith(HIDDEN, at):
        return None
    in_pair = name.startswith("--") or before[:-1].removesuffix("b").endswith("(")
    if named["pair"] and not in_pair:  # a list of names
        return None
    if named["tag"] and not before.endswith("<"):
        return None
    if opening := _OPENING.match(text, at):
        at, quote = opening.end(), opening[1]
        end = _end(_QUOTED[quote], text, at) if quote in _QUOTED else text.find(quote, at)
        end = len(text) if end < 0 else end  # it was cut short
        return (at, end) if holds_secret(name, text[at:end]) else None
    if group := _GROUP.match(text, at):
        return group.span() if holds_secret(name, group[0].split(",")) and len(group[0]) > 2 else None
    if name.lower().endswith("cookie") and (cookies := _COOKIES.match(text, at)):
        return cookies.span()
    end = _end(_BARE, text, at)
    return (at, end) if holds_secret(name, text[at:end]) and not _is_prose(named, text, end) else None


def _is_prose(named: re.Match[str], text: str, end: int) -> bool:
    """Such as "bad password: expired", or the line of a traceback that says `api_key=api_key`."""
    value = text[named.end() : end]
    if value in ("None", "null", "true", "false", "True", "False", named["name"]) or value == "=":
        return True
    if _CODE.fullmatch(value) and text[end : end + 1] in ("(", "["):
        return True
    return bool(_WORD.fullmatch(value)) and (value[0] == "$" or (named["gap"] or "=") != "=")


def _end(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at
