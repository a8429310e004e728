"""Ties the pause of an adopted thread to the tasks that go on from it.

LangGraph knows a question by its task's namespace and its number, and a subgraph by the order in which it
started. Onceward knows both by position, which only a running task has. So for the one step that an adopted
thread was paused in, this record translates.
"""

import inspect
from collections.abc import Callable
from typing import Self

from langgraph.config import get_config
from langgraph.types import Interrupt, interrupt
from msgspec import Struct, msgpack

from onceward.effects.model import digest
from onceward.effects.position import Position
from onceward.state.codec import fingerprint, to_json
from onceward.state.frames import Snapshot
from onceward.state.snapshot import SUBGRAPH
from onceward.upstream import CONF, CONFIG_KEY_CHECKPOINT_NS, NS_END, NS_SEP

ADOPTED_PAUSE = SUBGRAPH + "adopted"
"""Its name in a snapshot. It goes when the step ends, with the subgraphs' checkpoints."""


class AdoptedPause(Struct):
    questions: dict[str, bytes] = {}
    """By LangGraph's id: the `mark` of each pending question's value."""
    answered: dict[str, int] = {}
    """By task id: how many answers it had been given. They are stored under `answer_id`."""
    failed: list[str] = []
    """The ids of tasks that raised after their last answer, so that its question still shows as pending."""
    subgraphs: dict[str, dict[str, list[int]]] = {}
    """By task id and tool call id: the numbers in the namespaces of the subgraphs that the call started."""
    asked: dict[str, list[str]] = {}
    """By the id of a subgraph's task: the ids of the questions that it stopped at."""

    @classmethod
    def of(cls, snapshot: Snapshot) -> Self | None:
        return msgpack.decode(snapshot[ADOPTED_PAUSE], type=cls) if ADOPTED_PAUSE in snapshot else None

    def question_id(self, position: Position, nth: int) -> str | None:
        """The id under which the `nth` question of the position was asked before, if it was."""
        namespace = get_config()[CONF][CONFIG_KEY_CHECKPOINT_NS]
        task = namespace.rpartition(NS_END)[2]
        answered = self.answered.get(task, 0)
        if len(getattr(position.parent, "tool_calls", ())) > 1:
            return self._shared(position, nth, [_id(namespace, answered), _id(namespace, 0)])
        if nth and _id(namespace, nth) in self.questions:
            return _id(namespace, nth)
        # Older releases of LangGraph gave all of a task's questions the id of its first.
        if nth == answered - (task in self.failed) and _id(namespace, 0) in self.questions:
            return _id(namespace, 0)
        return answer_id(task, nth) if nth < answered else None

    def _shared(self, position: Position, nth: int, candidates: list[str]) -> str | None:
        """The tool calls of one node share their ids. Only one that asks the very question may take it."""
        asked = mark(value_being_asked())
        question = next((each for each in candidates if self.questions.get(each) == asked), None)
        if question is None:
            return None
        journal, memo = position.task.journal, digest("adopted question", question)
        claim = digest(position.path, nth).encode()
        with journal.lock:  # the memo keeps a second call from taking the same answer, also in a replay
            if memo not in journal.memos:
                journal.remember(memo, claim)
            return question if journal.memos[memo] == claim else None

    def namespace_number(self, position: Position, task: str, count: Callable[[], int]) -> int:
        """The number that the subgraph which starts here had before. `count` is LangGraph's own counter."""
        calls = self.subgraphs[task]
        call = get_config()["metadata"].get("lc_tool_call_id") or ""
        numbers, nth = calls.get(call, []), position.nth("adopted namespace")
        if call and nth < len(numbers):
            return numbers[nth]
        # Where the old checkpoints name no tool call, the order of starting is all there is to go by.
        taken = {number for name, numbers in calls.items() if name for number in numbers}
        while (number := count()) in taken:
            pass
        return number


def answer_id(task: str, nth: int) -> str:
    return digest("adopted answer", task, nth)


def mark(value: object) -> bytes:
    """As JSON, because the old checkpointer may have made a list of a tuple."""
    return fingerprint(to_json(value), name="the interrupt's value")


def _id(namespace: str, nth: int) -> str:
    return Interrupt.from_ns(None, f"{namespace}{NS_SEP}{nth}" if nth else namespace).id


def value_being_asked() -> object:
    """LangGraph's `interrupt` looks for an answer before it shows its value to anything."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not interrupt.__code__:
        frame = frame.f_back
    return frame.f_locals.get("value") if frame else None
