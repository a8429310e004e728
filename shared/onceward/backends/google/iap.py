"""Verifies the token that Identity-Aware Proxy adds to each request. Its unsigned headers are never read."""

import math
import threading

import httpx

from onceward.errors import Refused
from onceward.storage.ports import Clock, Unavailable

HEADER = "X-Goog-IAP-JWT-Assertion"
ISSUER = "https://cloud.google.com/iap"
KEYS_URL = "https://www.gstatic.com/iap/verify/public_key"

_SKEW_SECONDS = 30
_KEYS_SECONDS = 3600
_REFETCH_SECONDS = 10  # so that tokens with unknown key ids do not each cost a fetch


class Verifier:
    def __init__(self, audience: str, clock: Clock | None = None) -> None:
        self._audience, self._clock = audience, clock or Clock()
        self._lock = threading.Lock()
        self._keys: dict[str, str] = {}
        self._fetched_at = self._tried_at = -math.inf

    def identity(self, token: str | None) -> str:
        """The user's email address. Raises `Refused`, or `Unavailable` if Google's keys cannot be had."""
        from google.auth import jwt

        if not token:
            raise Refused("this request did not come through Identity-Aware Proxy")
        try:
            header = jwt.decode_header(token)  # type: ignore[no-untyped-call]
            if header.get("alg") != "ES256":
                raise ValueError
            claims = jwt.decode(  # type: ignore[no-untyped-call]
                token, self._key(header["kid"]), audience=self._audience, clock_skew_in_seconds=_SKEW_SECONDS
            )
        except (ValueError, KeyError, TypeError, RecursionError):  # its message would quote the token
            raise Refused(
                "the IAP token is malformed, expired, wrongly signed, or not for ONCEWARD_CONSOLE_AUDIENCE"
            ) from None
        if claims.get("iss") != ISSUER or not claims.get("email"):
            raise Refused("the token is not an identity from Identity-Aware Proxy")
        return str(claims["email"])

    def _key(self, key_id: str) -> str:
        with self._lock:
            now = self._clock.now()
            stale = now - self._fetched_at > _KEYS_SECONDS
            if (stale or key_id not in self._keys) and now - self._tried_at > _REFETCH_SECONDS:
                self._tried_at = now
                try:
                    self._keys = dict(httpx.get(KEYS_URL, timeout=10).raise_for_status().json())
                except (httpx.HTTPError, ValueError) as error:
                    raise Unavailable(f"cannot fetch IAP's public keys: {error}") from error
                self._fetched_at, stale = now, False
            if stale:
                raise Unavailable("cannot fetch IAP's public keys")
            return self._keys[key_id]
