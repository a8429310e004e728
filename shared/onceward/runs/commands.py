"""What a person can do to a run. Each function edits one `Change`, so it is fenced like any other write."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec.structs import replace

from onceward.effects.model import EffectRecord, read_effects, writes
from onceward.effects.position import in_doubt
from onceward.errors import NotFound, Refused
from onceward.runs import outbox, status
from onceward.runs.model import QUEUED, RunRecord, Slot
from onceward.runs.thread import Change
from onceward.state.codec import encode, fingerprint
from onceward.stepping.contract import Cursor

Verdict = Literal["applied", "not_applied", "keep"]

_ANSWERS_REMEMBERED = 32


def _refuse(change: Change, verb: str, why: str = "") -> Refused:
    return Refused(f"cannot {verb} thread {change.thread.id!r}: {why or f'its run is {change.run.status}'}")


def _effects(change: Change, run: RunRecord, step: int | None = None) -> list[EffectRecord]:
    return read_effects(change.backend.store, change.part, run.number, step)


def resume(change: Change, answers: Mapping[str, Any] | None) -> None:
    run = change.run
    pending = {question.id: question for question in run.questions}
    if not answers:
        if pending:
            raise _refuse(change, "resume", f"it needs an answer to {', '.join(pending)}")
        if run.status != "waiting":
            raise _refuse(change, "resume")
        status.note(change, "resumed")
        return status.let_go_on(change)
    fresh: dict[str, None] = {}
    for question_id, answer in answers.items():
        mark = fingerprint(answer, name="the answer")
        if question_id in pending:
            fresh[question_id] = None
            run.answers[question_id] = encode(answer, name="the answer")
            run.answered[question_id] = mark
        elif run.answered.get(question_id) != mark:
            how = "was already answered otherwise" if question_id in run.answered else "is not pending"
            raise _refuse(
                change, "resume", f"interrupt {question_id!r} {how}; pending: {list(pending) or 'none'}"
            )
    if fresh:
        run.answered = dict(list(run.answered.items())[-max(_ANSWERS_REMEMBERED, len(fresh)) :])
        run.questions = [question for question in run.questions if question.id not in fresh]
        status.limit_dialogue(run)
        run.failures = [] if run.status == "waiting" else run.failures
        status.note(change, "resumed", interrupts=list(fresh))
        status.let_go_on(change, None if run.status == "waiting" else {pending[each].task for each in fresh})
    return None


def retry(change: Change) -> None:
    run = change.run
    if run.status == "running" and not run.dead_letter_open:  # the same request again
        return
    if run.status not in ("dead", "running"):
        raise _refuse(change, "retry", "its run was rolled back" if run.rolling_back else "")
    for slot in run.slots:
        if slot.failure:
            if '"kind": "recursion_limit"' in slot.failure:
                run.cursor.stop = None
            slot.due, slot.attempts, slot.failure, slot.postponed_since = change.now, 0, None, None
    status.close_dead_letter(change, run, "retried")
    status.note(change, "retried")
    status.refresh(change)


def cancel(change: Change, number: int) -> None:
    run = change.run
    if number != run.number:
        queued = change.thread.run(number)
        if queued and queued.status == QUEUED:
            queued.status, queued.updated_at = "cancelled", change.now
            outbox.emit(change, queued, outbox.RUN_ENDED)
            change.save(queued)
        return
    if run.status == "cancelled":
        return
    if run.status == "done":
        raise _refuse(change, "cancel")
    effects = _effects(change, run, run.steps) if run.journalled else []
    if run.rolling_back:  # the effect being undone holds its business key until the undo's step commits
        if run.status == "running" or any(record.state != "not_applied" for record in effects):
            raise _refuse(change, "cancel", "an undo is under way, and must end first")
        effects, run.rolling_back = _effects(change, run), False
    status.close_dead_letter(change, run, "cancelled")
    status.note(change, "cancelled")
    for record in effects:
        if record.claim and not record.in_doubt:
            change.mutations += writes(change.part, record)  # a late outcome frees its business key
    if doubts := [record for record in effects if record.in_doubt]:
        run.status = "cancelled"
        error = in_doubt(doubts[0], "the run was cancelled before its outcome was known")
        run.failures = [status.failure_of(error, doubts[0].node, change.now)]
        status.open_dead_letter(change, run.failures[0])
    status.finish(change, "cancelled")


def settle(change: Change, number: int, effect_id: str | None, verdict: Verdict, result: Any) -> None:
    run = change.run if number == change.run.number else change.thread.run(number)
    if run is None or run.status == "running":
        raise _refuse(change, "settle an effect of")
    effects = _effects(change, run, run.steps)
    record = _pick(change, effects, effect_id, verdict)
    if verdict == "keep":
        if record.state != "applied":
            raise Refused(f"effect {record.id} is {record.state}: first settle whether it happened")
        settled = replace(record, kept=True)
    elif verdict == "applied":
        settled = replace(record, state="applied", result=encode(result, name="the result"), released=False)
    else:
        settled = replace(record, state="not_applied", retryable=True, released=True)
    # Until it is sent again, "it did not happen" can be taken back, unless that freed a business key.
    open_to_doubt = record.in_doubt or (record.released and not record.business and not run.finished)
    if verdict != "keep" and not open_to_doubt:
        if settled.state != record.state:
            raise Refused(f"effect {record.id} is already known to be {record.state}")
        settled = record
    change.mutations += writes(change.part, settled)
    status.note(change, "settled", effect=record.id, verdict=verdict)
    if run.finished and not any(other.in_doubt for other in effects if other.id != record.id):
        status.close_dead_letter(change, run, "settled")
        change.save(run)


def _pick(
    change: Change, effects: list[EffectRecord], effect_id: str | None, verdict: Verdict
) -> EffectRecord:
    if effect_id is not None:
        matches = [record for record in effects if record.id == effect_id]
    elif verdict == "keep":
        failures = "".join(slot.failure or "" for slot in change.run.slots)
        matches = [record for record in effects if record.id in failures]
    else:
        matches = [record for record in effects if record.in_doubt]
        matches = matches or [record for record in effects if record.claim]  # its outcome came late
    if not matches:
        raise NotFound(
            f"thread {change.thread.id!r} has no effect {f'{effect_id!r} ' if effect_id else ''}to settle"
        )
    if len(matches) > 1:
        raise Refused(f"name the effect to settle: {', '.join(record.id for record in matches)}")
    return matches[0]


def roll_back(change: Change, number: int) -> None:
    run = change.run
    if number != run.number:
        raise _refuse(change, "roll back", "a later run has started on it")
    if run.rolling_back:
        if run.status == "dead":
            retry(change)
        return
    if run.status == "running":
        raise _refuse(change, "roll back", "its run is running; cancel it first")
    effects = _effects(change, run)
    if doubts := [record.id for record in effects if record.in_doubt]:
        raise _refuse(change, "roll back", f"first settle effect {', '.join(doubts)}")
    for record in effects:
        if record.claim:
            change.mutations += writes(change.part, record)
    status.close_dead_letter(change, run, "rolled_back")
    status.note(change, "rolled_back")
    run.rolling_back, run.steps = True, run.steps + 1
    status.begin_step(change, Cursor(), [Slot(change.now)])
    status.refresh(change)
