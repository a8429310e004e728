"""Where a page of a list ended, as text that can travel in a link and come back."""

from onceward.errors import Refused
from onceward.storage.ports import IndexEntry


def token_of(entry: IndexEntry) -> str:
    # The part comes last, because only it can hold a space.
    return f"{entry.rank} {entry.key} {entry.part}"


def entry_at(token: str) -> IndexEntry:
    try:
        rank, key, part = token.split(" ", 2)
        token.encode()  # the stores take no half of a surrogate pair
        if abs(int(rank)) < 2**63 and "\0" not in token:
            return IndexEntry(int(rank), part, key)
    except (ValueError, AttributeError):
        pass
    raise Refused("this link to a further page is damaged")
