"""The columns that people query. They hold no secrets, and nothing is ever restored from them."""

import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

from onceward.effects.model import EffectRecord
from onceward.errors import OncewardError
from onceward.runs.model import RunRecord
from onceward.state.codec import decode, to_redacted
from onceward.util.redaction import redact
from onceward.util.text import storable

_LONGEST = 2**18  # characters in a cell


def timestamp(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(" ", "microseconds").removesuffix("+00:00")


def shown(read: Callable[[], Any], secrets: Sequence[str]) -> str:
    """JSON text, whose escapes hold a NUL or half a surrogate pair."""
    try:
        text = json.dumps(to_redacted(read(), secrets), ensure_ascii=False)
    except OncewardError as error:  # such as a class that this process does not have
        text = json.dumps({"not_shown": redact(str(error), secrets)})
    if len(text) > _LONGEST:
        text = json.dumps({"not_shown": f"{len(text)} characters", "start": text[: _LONGEST // 8]})
    return storable(text)


def decoded(data: bytes, name: str, secrets: Sequence[str]) -> str | None:
    return shown(lambda: decode(data, name=name), secrets) if data else None


def run_columns(run: RunRecord) -> dict[str, Any]:
    """Those that a run's effects repeat, so that they are found by the same filters."""
    return {
        "graph": run.graph,
        "status": run.status,
        "run_id": run.id,
        "run_number": run.number,
        "request_id": run.request_id,
        "created_at": timestamp(run.created_at),
        "finished_at": timestamp(run.updated_at),
    }


def effect_columns(effect: EffectRecord, secrets: Sequence[str]) -> dict[str, Any]:
    name = effect.name.rpartition(".")[2]
    return {
        "effect_id": effect.id,
        "effect_name": name,
        "effect_node": effect.node,
        "effect_state": effect.state,
        "effect_key": effect.key,
        "effect_sends": effect.sends,
        "effect_sent_at": timestamp(effect.first_sent_at),
        "effect_arguments": decoded(effect.arguments, name, secrets),
        "effect_result": decoded(effect.result, name, secrets),
        "effect_reason": redact(effect.reason, secrets) or None,
    }
