"""Which names hold a secret. A name's last word decides: `access_token` does, and `token_count` does not."""

import re
from functools import lru_cache
from typing import Any, Literal

HIDDEN = "(hidden)"

_LONGEST_NAME = 100
_SHORTEST_TOKEN = 8
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_FILLERS = {"value", "hash", "base", "header", "plain", "raw", "pem", "json", "v"}
_WORDS = {"pwd", "pw", "otp", "totp", "cvv", "cvc", "jwt", "bearer", "hapikey"}
# These are matched without the gaps between words, since many names have none.
_ENDINGS = re.compile(
    r"(?:passw(?:or)?ds?|passphrase|passcode|secrets?|credentials?|creds|cookies?|cardnumber|webhookurl"
    r"|connectionstring|(?:db|smtp|user|admin|mail|ftp)pass|(?:card|atm)pin|basicauth"
    r"|(?:access|refresh|auth|api|bearer|session|security|bot|private)token"
    r"|(?:api|secret|private|access|signing|encryption|licen[cs]e|subscription|master|auth|app|account"
    r"|consumer|admin|functions|hmac|ssh|servicerole|openai|anthropic|stripe|sendgrid|mailgun)keys?)\Z"
)
# A name that starts with one of these is more likely that of a tool or a node.
_VERBS = {"get", "fetch", "load", "read", "check", "rotate", "reset", "has", "needs"}
_AMBIGUOUS = {"auth", "authorization", "pass"}
# Tokens that mark a position in a list, name a request, or are a model's pieces of text.
_PLAIN_TOKEN = re.compile(
    r"(?:page|paging|pagination|next|prev|previous|continuation|continue|cursor|sync|delta|skip|resume"
    r"|idempotency|request|start|stop|end|first|last|per|max|eos|bos|pad|unk|sep|mask)token\Z"
)
_NOT_ONE_WORD = re.compile(
    r"(?i:bearer|basic|token|digest|bot|apikey|key|sso?ws|oauth|aws4\S{0,20}) \S|\S*+\Z"
)


@lru_cache(4096)
def _kind(name: str) -> Literal["secret", "ambiguous", "plain"]:
    words = [word.lower() for word in _WORD.findall(name)]
    while words and words[-1] in _FILLERS:
        words.pop()
    joined = "".join(words)
    if not words or _PLAIN_TOKEN.search(joined):
        return "plain"
    if words[-1] in _WORDS or _ENDINGS.search(joined):
        return "ambiguous" if words[0] in _VERBS and "password" not in words else "secret"
    return "ambiguous" if words[-1] in _AMBIGUOUS or joined.endswith("token") else "plain"


def is_secret_name(name: str) -> bool:
    """Whether it may hold a secret. `holds_secret` also looks at the value."""
    return _kind(name[-_LONGEST_NAME:]) != "plain"


def holds_secret(name: str, value: Any) -> bool:
    """A `token` may be a word or a currency, so under such a name the value must look like a credential."""
    kind = _kind(name[-_LONGEST_NAME:])
    if kind == "plain" or value is None or isinstance(value, bool):
        return False
    if isinstance(value, str):
        if not value.strip("*"):  # empty, or masked already
            return False
        return kind == "secret" or (len(value) >= _SHORTEST_TOKEN and bool(_NOT_ONE_WORD.match(value)))
    if isinstance(value, dict | list | tuple) and not value:
        return False
    is_login = isinstance(value, list | tuple) and len(value) == 2 and name.lower() == "auth"
    return kind == "secret" or is_login
