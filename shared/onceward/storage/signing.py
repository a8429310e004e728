"""The key with which a deployment signs what it hands to browsers."""

import secrets
from contextlib import suppress

from onceward.storage.envelope import pack, unpack
from onceward.storage.layout import CONSOLE
from onceward.storage.ports import Conflict, Insert, KeyRange, Row, Store, new_version

_KEY = KeyRange(CONSOLE, "csrf")


def signing_key(store: Store) -> bytes:
    """Kept in the store, so that a form from one instance is good at another, and after a restart."""
    while not (rows := store.read([_KEY])):
        with suppress(Conflict):  # another instance made it first
            store.commit([Insert(Row(_KEY.part, _KEY.start, pack(secrets.token_bytes()), new_version()))])
    return unpack(rows[0].value, bytes)
