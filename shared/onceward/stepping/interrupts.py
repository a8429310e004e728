"""Ties each `interrupt` to the position that asked it.

LangGraph hands out answers by order of arrival, so tools that ask at once can get each other's. Here a
question's id derives from its position, and an answer is found only by that id.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from langgraph.errors import GraphInterrupt, is_invalid_resume

from onceward.effects.model import digest
from onceward.effects.position import Position
from onceward.state.codec import decode, encode
from onceward.stepping.adopted_pause import AdoptedPause
from onceward.stepping.contract import PendingInterrupt
from onceward.util.text import describe

deadline: ContextVar[tuple[float, bytes] | None] = ContextVar("onceward_deadline", default=None)
"""The timeout and encoded default of the question being asked."""


class StepInterrupts:
    """The questions and answers of one step."""

    def __init__(
        self, checkpoint_id: str, answers: Mapping[str, bytes], adopted: AdoptedPause | None
    ) -> None:
        self.adopted = adopted
        self._checkpoint_id = checkpoint_id
        self._answers = answers
        self._asked: dict[Position, tuple[str, tuple[float, bytes] | None]] = {}
        self._labelled: dict[str, tuple[float, bytes] | None] = {}
        self.rejected: dict[str, str] = {}

    def ask(self, position: Position) -> None:
        nth = position.nth("interrupt")
        question = self.adopted.question_id(position, nth) if self.adopted else None
        question = question or digest(self._checkpoint_id, position.path, nth)
        self._asked[position] = question, deadline.get()

    def answer(self, position: Position) -> list[Any]:
        """A list that holds the answer to the position's latest question, or an empty one."""
        data = self._answers.get(self._asked[position][0]) if position in self._asked else None
        return [] if data is None else [decode(data, name="the answer")]

    def leaving(self, position: Position, error: BaseException) -> None:
        """Give an interrupt its id as it leaves the position that raised it."""
        if (asked := self._asked.pop(position, None)) is None:
            return
        question, limit = asked
        if is_invalid_resume(error):
            self.rejected[question] = describe(error)
        elif isinstance(error, GraphInterrupt) and question not in self._answers:
            for interrupt in error.args[0]:
                if interrupt.id not in self._labelled:
                    interrupt.id = question
                    self._labelled[question] = limit

    def pending(self, task: str, pause: GraphInterrupt, now: float) -> list[PendingInterrupt]:
        questions = []
        for interrupt in pause.args[0]:
            payload = encode((interrupt.value, interrupt.response_schema), name="the interrupt's value")
            questions.append(question := PendingInterrupt(interrupt.id, task, payload))
            if limit := self._labelled.get(interrupt.id):
                question.deadline, question.default = now + limit[0], limit[1]
        return questions
