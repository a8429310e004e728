"""Text from errors and users, made fit to store."""

_LONGEST = 4000


def clip(text: str, limit: int = _LONGEST) -> str:
    return text if len(text) <= limit else f"{text[:limit]}... ({len(text) - limit} more characters)"


def storable(text: str) -> str:
    """UTF-8 has no half of a surrogate pair, so one is kept as its escape."""
    return text.encode(errors="backslashreplace").decode()


def describe(error: BaseException) -> str:
    return clip(f"{type(error).__name__}: {error}".removesuffix(": "))
