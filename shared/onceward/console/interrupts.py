"""A pending interrupt as a person sees it, with a button for each answer that its shape makes certain."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from onceward.console.formatting import Unread, attempt, json_text
from onceward.runs.details import InterruptView
from onceward.util.redaction import redact
from onceward.util.text import harmless

_SHOWN = 20_000
_BUTTONS = 12


class AnswerButton(NamedTuple):
    label: str
    answer: str
    """JSON text."""


class ShownInterrupt(NamedTuple):
    id: str
    title: str
    body: str
    whole: bool
    """Whether `body` shows all of the value. Nobody should approve, in one click, what they cannot see."""
    schema: Any
    choices: list[AnswerButton]
    deadline: float | None
    default: Any


def asked(question: InterruptView) -> ShownInterrupt:
    payload = attempt(question.payload.read)
    value, schema = (payload, None) if isinstance(payload, Unread) else payload
    title, shown, answers = "A question", value, _by_schema(schema)
    with suppress(KeyError, TypeError, AttributeError):  # it only resembles a known shape
        title, shown, answers = _by_shape(value, schema, answers)
    body = "" if shown is None else json_text(shown, _SHOWN, 2)
    whole = not isinstance(value, Unread) and len(harmless(title + body, 2 * _SHOWN)) <= _SHOWN
    choices = [AnswerButton(label, json.dumps(answer)) for label, answer in answers] if whole else []
    default = attempt(question.default.read) if question.default else None
    return ShownInterrupt(
        question.id, redact(title), body, whole, schema, choices, question.deadline, default
    )


Answers = list[tuple[str, Any]]


def _by_schema(schema: Any) -> Answers:
    if not isinstance(schema, dict):
        return []
    if schema.get("type") == "boolean" and not {"enum", "const"} & schema.keys():
        return [("Yes", True), ("No", False)]
    values = schema.get("enum") or ([schema["const"]] if "const" in schema else [])
    return [(str(value), value) for value in values] if len(values) <= _BUTTONS else []


def _by_shape(value: Any, schema: Any, answers: Answers) -> tuple[str, Any, Answers]:
    if isinstance(value, str):
        return value, None, answers
    if "action_requests" in value:  # LangChain's human-in-the-loop middleware: one question for a turn
        calls = value["action_requests"]
        allowed = [config["allowed_decisions"] for config in value["review_configs"]]
        answers = [
            (kind.title() + " all" * (len(calls) > 1), {"decisions": [{"type": kind}] * len(calls)})
            for kind in ("approve", "reject")
            if all(kind in each for each in allowed)
        ]
        return f"Call {', '.join(call['name'] for call in calls)}?", calls, answers
    if value.get("type") == "tool_approval":  # the same, with one question for each call
        branches = [schema, *schema.get("$defs", {}).values()]
        kinds = [branch.get("properties", {}).get("type", {}).get("const") for branch in branches]
        answers = [(kind.title(), {"type": kind}) for kind in ("approve", "reject") if kind in kinds]
        return f"Call {value['name']}?", {key: value[key] for key in ("args", "description")}, answers
    if not isinstance(title := value["question"], str):
        raise TypeError
    return title, {key: item for key, item in value.items() if key != "question"} or None, answers
