"""The picture of a dead letter as it was made, which is also its Firestore document.

Users' data is held as JSON text, cut short: a document is limited in size, depth and field names.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from onceward.dead_letters.records import Letter, harmless, one_line
from onceward.effects.model import read_effects
from onceward.runs.model import RunInput, RunRecord, input_key
from onceward.runs.thread import Thread
from onceward.runs.views import EffectView
from onceward.state.codec import decode, to_json
from onceward.state.frames import Log, frame_span
from onceward.state.snapshot import VALUE, header_of
from onceward.storage.envelope import unpack
from onceward.storage.ports import KeyRange, Unavailable

Prepare = Callable[[str], object]

# In characters of up to four bytes. With every part at its limit, a document stays under 1 MiB.
_LARGE, _MEDIUM, _SMALL = 30_000, 10_000, 300
_EFFECTS, _FAILURES, _BREAKERS = 50, 13, 50
_WORTH_DECODING = 2**18


def _text(value: Any, limit: int) -> str:
    return harmless(json.dumps(value, ensure_ascii=False), limit)


def _failure(failure: Mapping[str, Any], *, last: bool) -> dict[str, Any]:
    return {
        "at": failure["at"],
        "kind": one_line(failure["kind"]),
        "node": failure["node"] and one_line(failure["node"]),
        "error": harmless(failure["message"], 1000),
        "traceback": harmless(failure["traceback"], 2100) if last else "",
        "details": _text(failure["details"], _LARGE) if last else "{}",
    }


def _document(letter: Letter, task: dict[str, Any], **rest: Any) -> dict[str, Any]:
    return {
        "task_id": letter.run_id or letter.id,
        "original_task": task,
        "failure_history": [],
        "last_error": letter.error,
        "circuit_breaker_states": {},
        "escalation_level": "digest",
        "created_at": letter.created_at,
        "effects": [],
        "last_checkpoint": None,
        **rest,
    }


def of_message(letter: Letter, data: bytes, attributes: Mapping[str, str]) -> dict[str, Any]:
    task = {
        "message": harmless(data[: 4 * _LARGE + 4].decode(errors="backslashreplace"), _LARGE),
        "bytes": len(data),
        "attributes": _text(dict(attributes), _MEDIUM),
    }
    failure = {"at": letter.created_at, "kind": letter.kind, "node": None, "message": letter.error}
    history = [_failure(failure | {"traceback": "", "details": {}}, last=True)]
    return _document(letter, task, failure_history=history)


def of_run(
    letter: Letter,
    thread: Thread,
    run: RunRecord,
    failure: Mapping[str, Any],
    history: list[Mapping[str, Any]],
    prepare: Prepare,
) -> dict[str, Any]:
    store = thread.backend.store

    def shown(data: bytes) -> Any:
        """Never raises: a graph or class that does not load may be the very reason for this letter."""
        if len(data) > _WORTH_DECODING:
            return f"<{len(data):,} bytes>"
        with suppress(Exception):
            return to_json(decode(data, name="a value")) if data else None
        try:
            prepare(run.graph)
            return to_json(decode(data, name="a value"))
        except Exception:
            return "<not readable without its graph>"

    spans = [KeyRange(thread.part, input_key(run.number))]
    rows = store.read([*spans, frame_span(thread.part, *run.frames)] if run.frames else spans)
    start = rows.pop() if rows and rows[-1].key == input_key(run.number) else None
    snapshot = Log().extend(rows).snapshot
    task = {
        "graph": letter.graph,
        "thread_id": thread.id,
        "request_id": run.request_id,
        "input": _text(start and shown(unpack(start.value, RunInput).input), _LARGE),
        "metadata": harmless(run.metadata, _MEDIUM),
    }
    checkpoint = None
    if header := header_of(snapshot):
        values = {
            name.removeprefix(VALUE): shown(data)
            for name, data in snapshot.items()
            if name.startswith(VALUE) and not name.startswith((VALUE + "branch:", VALUE + "__"))
        }
        following = [one_line(node, 100) for node in run.cursor.next[:20]]
        checkpoint = {
            "id": header.id,
            "step": header.step,
            "next": following,
            "values": _text(values, _LARGE),
        }
    records = read_effects(store, thread.part, run.number)
    # If there are too many, those in doubt come before the latest.
    kept = {record.id for record in sorted(records, key=lambda record: record.in_doubt)[-_EFFECTS:]}
    effects = [
        {
            "id": record.id,
            "name": one_line(EffectView.of(record).name, 100),
            "state": record.state,
            "key": record.key,
            "sends": record.sends,
            "arguments": _text(shown(record.arguments), _SMALL),
            "result": _text(shown(record.result), _SMALL),
        }
        for record in records
        if record.id in kept
    ]
    earlier = [
        each for each in history if (each["at"], each["message"]) != (failure["at"], failure["message"])
    ]
    failures = [*(_failure(each, last=False) for each in earlier), _failure(failure, last=True)]
    return _document(
        letter,
        task,
        failure_history=failures[-_FAILURES:],
        circuit_breaker_states=_breakers(thread, letter.kind, failure["details"]),
        effects=effects,
        last_checkpoint=checkpoint,
    )


def _breakers(thread: Thread, kind: str, details: Mapping[str, Any]) -> dict[str, str]:
    states = details.get("circuit_breaker_states")
    if kind == "waited_too_long":
        from onceward.heal.admin import list_breakers

        with suppress(Unavailable):
            states = {breaker.tool: breaker.state for breaker in list_breakers(thread.backend)}
    pairs = list(states.items())[:_BREAKERS] if isinstance(states, dict) else []
    # Firestore takes no empty field name, and keeps those like __name__ for itself.
    return {one_line(tool, 100).lstrip("_") or "_": one_line(state, 20) for tool, state in pairs}
