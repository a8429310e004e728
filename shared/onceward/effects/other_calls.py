"""Calls outside this step that a new call must wait for, or whose result stands for it.

Those are the owner of its business key, and the calls on its thread's abandoned branches.
"""

from typing import NoReturn

from msgspec.structs import replace

from onceward import telemetry
from onceward.effects.abandoned import taken_row
from onceward.effects.model import EffectRecord, KeyRecord, digest, read_key, write_key
from onceward.effects.position import Position
from onceward.errors import Fatal, Postponed
from onceward.storage.ports import Insert, Mutation

_PATIENCE = 24 * 3600.0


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
            _wait(position, key.since, f"another call of {label} holds this business key")
        telemetry.count("onceward_duplicates_suppressed_total", node=position.task.node)
        return replace(record, state="applied", result=key.result, shared=True, sends=0), []
    generation = key.generation if key else 0
    owned = KeyRecord("owned", generation, fingerprint, journal.part, record.id, now)
    claim = write_key(record.business, owned, version)
    sent_as = digest(record.business, generation, fingerprint)
    return replace(record, key=sent_as, generation=generation, claim=claim.row.version), [claim]


def take_abandoned(record: EffectRecord, position: Position) -> EffectRecord | None:
    """If an equal call was applied on an abandoned branch, store its result as this call's and return that.

    Each stands for one new call only. Raises `Conflict` if a call beside this one took it first.
    """
    journal = position.task.journal
    earlier = journal.abandoned.named(record.name)
    if doubt := next((each for each in earlier if each.in_doubt), None):
        journal.abandoned.read_again()
        label = record.name.rpartition(".")[2]
        _wait(position, doubt.first_sent_at, f"an earlier call of {label} on this thread is in doubt")
    same = next(
        (each for each in earlier if each.fingerprint == record.fingerprint and not each.shared), None
    )
    if same is None or record.business:  # a business key passes its result on by itself
        return None
    record = replace(record, state="applied", result=same.result, key=same.key, sends=0)
    try:
        journal.store(record, [Insert(taken_row(journal.part, same))])
    finally:
        journal.abandoned.read_again()
    telemetry.count("onceward_duplicates_suppressed_total", node=position.task.node)
    return record


def _wait(position: Position, since: float, reason: str) -> NoReturn:
    """The longer the other call has taken so far, the longer until the next look."""
    now = position.backend.clock.now()
    position.stop(Postponed(now + min(max((now - since) / 2, 0.2), 60), reason, patience=_PATIENCE))
