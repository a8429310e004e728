"""What an exception says about the request behind it: never sent, perhaps applied, or neither.

Classes are recognised by name, so that no client has to be installed or imported, and so that the
clients which copy each other's names (httpx and httpcore; openai, anthropic and stripe) are all covered.
"""

from collections.abc import Iterator
from enum import Enum


class SendStatus(Enum):
    NOT_SENT = "not_sent"
    """The receiver never acted on it: no connection was made, or it answered 429."""
    UNKNOWN = "unknown"
    """It may have been applied: a timeout, a lost connection or a 5xx."""
    OTHER = "other"
    """Any other error, such as a 400 or a bug."""


# The operating system made no connection.
_REFUSED = {"ConnectionRefusedError", "gaierror", "SSLCertVerificationError"}
# A client failed while it connected. The built-in error beneath may be a timeout or a reset all the same.
_CONNECTING = {
    "ClientConnectorError",
    "ConnectError",
    "ConnectTimeout",
    "ConnectTimeoutError",
    "ConnectionTimeoutError",
    "EndpointConnectionError",
    "NewConnectionError",
    "PoolTimeout",
}
# Clients raise these both before and after sending. Only what they wrap can tell which.
_EITHER = {"APIConnectionError", "ConnectionError", "MaxRetryError", "URLError"}
_LOST = {
    "BrokenPipeError",
    "BrokenResourceError",
    "ChunkedEncodingError",
    "ClientConnectionError",
    "ClientPayloadError",
    "ClosedResourceError",
    "ConnectionAbortedError",
    "ConnectionClosedError",
    "ConnectionResetError",
    "DecodingError",
    "EndOfStream",
    "IncompleteRead",
    "NetworkError",
    "ProtocolError",
    "SMTPServerDisconnected",
    "SSLEOFError",
}
_LOW_LEVEL = {"builtins", "ssl", "anyio"}
_MCP_ERRORS = {"McpError", "MCPError"}
# A timeout (as two versions of the SDK number it), a closed connection, and the server's internal error.
_MCP_UNKNOWN = {408, -32001, -32000, -32603}
_HTTP_UNKNOWN = {408, 499}
_DEEPEST = 50


def send_status(error: BaseException) -> SendStatus:
    """Judges the error with all that it wraps. One unknown outcome among them makes the whole unknown."""
    return _judge(error, connecting=False, above=())


def http_status(error: BaseException) -> int | None:
    """The HTTP error status that a client's exception carries."""
    response = _attribute(error, "response")
    found = [_attribute(error, name) for name in ("status_code", "http_status", "status", "code")]
    found.append(_attribute(response, "status_code"))
    if isinstance(response, dict) and isinstance(about := response.get("ResponseMetadata"), dict):  # botocore
        found.append(about.get("HTTPStatusCode"))
    return next((int(each) for each in found if isinstance(each, int) and 400 <= each < 600), None)


def _judge(error: BaseException, *, connecting: bool, above: tuple[int, ...]) -> SendStatus:
    names = {kind.__name__ for kind in type(error).__mro__}
    own = _own_status(error, names)
    if own is SendStatus.UNKNOWN and not (connecting and type(error).__module__ in _LOW_LEVEL):
        return own
    connecting = bool(names & _CONNECTING) or (connecting and not names & _REFUSED)
    above = (*above, id(error))

    def judged(errors: Iterator[BaseException | None]) -> set[SendStatus]:
        fresh = {id(each): each for each in errors if each is not None and id(each) not in above}
        if len(above) > _DEEPEST:
            return {SendStatus.UNKNOWN}
        return {_judge(each, connecting=connecting, above=above) for each in fresh.values()}

    wrapped = list(_wrapped(error))
    beneath = judged(iter(wrapped))
    # What was being handled can add a doubt, but cannot take one away: its handler may have sent more.
    handled = judged(each for each in [error.__context__] if not any(each is other for other in wrapped))
    if SendStatus.UNKNOWN in beneath | handled:
        return SendStatus.UNKNOWN
    if own is SendStatus.NOT_SENT or (own is None and beneath == {SendStatus.NOT_SENT}):
        return SendStatus.NOT_SENT
    return SendStatus.UNKNOWN if own is None and names & _EITHER and not connecting else SendStatus.OTHER


def _own_status(error: BaseException, names: set[str]) -> SendStatus | None:
    """None if the error itself does not say."""
    if names & _MCP_ERRORS:
        code = _attribute(_attribute(error, "error"), "code")
        return SendStatus.UNKNOWN if code in _MCP_UNKNOWN else SendStatus.OTHER
    if status := http_status(error):
        if status == 429:
            return SendStatus.NOT_SENT
        return SendStatus.UNKNOWN if status >= 500 or status in _HTTP_UNKNOWN else SendStatus.OTHER
    if names & (_REFUSED | _CONNECTING):
        return SendStatus.NOT_SENT
    if names & _LOST or (not names & _EITHER and any("Timeout" in name for name in names)):
        return SendStatus.UNKNOWN
    return None


def _wrapped(error: BaseException) -> Iterator[BaseException]:
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for each in (error.__cause__, _attribute(error, "reason"), *error.args, *members):
        if isinstance(each, BaseException):
            yield each


def _attribute(owner: object, name: str) -> object:
    try:
        return getattr(owner, name, None)
    except Exception:  # some clients' properties raise when there was no response
        return None
