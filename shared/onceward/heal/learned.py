"""What one call leaves on the board for the next: learned parameters, the critic's advice, good replies."""

from typing import Any

from msgspec import Struct

LEARNED, ADVICE, CACHE = "learned/", "advice/", "cache/"


class Learned(Struct, frozen=True):
    parameters: dict[str, Any]
    cause: str
    by: str
    learned_at: float
    expires_at: float
    instead_of: str | None = None
    """A digest of the values that failed. A caller who passes others gets them sent."""


class Cached(Struct, frozen=True):
    document: bytes
    at: float
