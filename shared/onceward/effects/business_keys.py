"""A business key has one owner at a time, and passes that owner's result on to every other call."""

from msgspec.structs import replace

from onceward import telemetry
from onceward.effects.model import EffectRecord, KeyRecord, digest, read_key, write_key
from onceward.effects.position import Position
from onceward.errors import Fatal, Postponed
from onceward.storage.ports import Mutation

_KEY_PATIENCE = 24 * 3600.0


class KeyMismatch(Fatal):
    kind = "key_mismatch"


def claim_key(
    record: EffectRecord, fingerprint: bytes, position: Position
) -> tuple[EffectRecord, list[Mutation]]:
    """Take the business key along with the intent, or take the result that it already has."""
    if not record.business or record.claim:
        return record, []
    journal, label = position.task.journal, record.name.rpartition(".")[2]
    if journal.touches(record.business):
        journal.fence.write()
    key, version = read_key(position.backend.store, record.business)
    now = position.backend.clock.now()
    if key and key.state != "free":
        if not key.thread:
            raise KeyMismatch(
                f"{label} was already called with this business key, on a thread since deleted",
                cause=f"{label}: key of a deleted thread",
            )
        if key.fingerprint != fingerprint:
            raise KeyMismatch(
                f"{label} was already called with this business key and other arguments",
                cause=f"{label}: key reused",
            )
        if key.state == "owned":
            until = now + min(max((now - key.since) / 2, 0.2), 60)
            reason = f"another call of {label} holds this business key"
            position.stop(Postponed(until, reason, patience=_KEY_PATIENCE))
        telemetry.count("onceward_duplicates_suppressed_total", node=position.task.node)
        return replace(record, state="applied", result=key.result, shared=True, sends=0), []
    generation = key.generation if key else 0
    owned = KeyRecord("owned", generation, fingerprint, journal.part, record.id, now)
    claim = write_key(record.business, owned, version)
    sent_as = digest(record.business, generation, fingerprint)
    return replace(record, key=sent_as, generation=generation, claim=claim.row.version), [claim]
