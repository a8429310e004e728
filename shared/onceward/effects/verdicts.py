"""A person's word on what became of a call. It takes the place of whatever was recorded."""

from msgspec.structs import replace

from onceward.effects.model import MEMO, EffectRecord, journal_prefix, read_key, result_id, writes
from onceward.errors import Refused
from onceward.storage.layout import thread_of
from onceward.storage.ports import Delete, KeyRange, Mutation, Store


def overrule(store: Store, part: str, record: EffectRecord, result: bytes | None) -> list[Mutation]:
    """What to commit if the call was applied with this encoded result, or, with None, was not applied.

    A commit that loses a race for the business key raises `Conflict`: read the record again and repeat.
    """
    if result is None:
        settled = replace(
            record, state="not_applied", result=b"", retryable=True, resendable=True, kept=False
        )
    else:
        settled = replace(record, state="applied", result=result, resendable=False)
    if record.in_doubt:  # its sender may still report, and knows better than a guess
        return writes(part, settled)
    if record.state != "not_applied":
        settled = replace(settled, overruled=record.sends)
    mutations = writes(part, _with_its_key(store, settled))
    if (settled.state, settled.result) != (record.state, record.result):
        # A tool call that has finished would otherwise go on giving what it made of the old outcome.
        memo = f"{journal_prefix(record.run, record.step)}{MEMO}{result_id(record.path)}"
        mutations.append(Delete(KeyRange(part, memo)))
    return mutations


def _with_its_key(store: Store, record: EffectRecord) -> EffectRecord:
    """The record as the owner of its business key again, if the verdict is that key's concern."""
    if not record.business or record.key_version:
        return record
    key, version = read_key(store, record.business)
    if key is None:
        return record
    applied = record.state == "applied"
    if record.shared:
        if not applied and key.state != "free":
            raise Refused(
                f"effect {record.id} only shares a result: "
                f"first settle effect {key.effect} of thread {thread_of(key.thread)!r}"
            )
        return record
    if key.effect == record.id or (applied and key.state == "free"):
        return replace(record, key_version=version, generation=key.generation)
    if applied and key.state == "owned":
        raise Refused(
            f"effect {key.effect} of thread {thread_of(key.thread)!r} has taken the business key since, "
            "and its outcome is not known yet: wait for it, or settle it first"
        )
    return record
