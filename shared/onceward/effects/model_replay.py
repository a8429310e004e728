"""Once an effect has followed a chat model's reply, every replay gets that reply again."""

from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage

from onceward.effects.model import digest
from onceward.effects.position import Position
from onceward.errors import Unstorable
from onceward.state.codec import decode, encode, fingerprint

_NAME = "the model's reply"


class ModelCall:
    """One call of a model. `recorded` is what it got before, or None."""

    def __init__(
        self, position: Position, how: str, messages: Sequence[BaseMessage], options: Mapping[str, Any]
    ) -> None:
        # System prompts often hold the time, and a tool may read what the effect has changed since.
        said = [
            (each.type, each.tool_call_id if isinstance(each, ToolMessage) else each.content)
            for each in messages
            if each.type != "system"
        ]
        try:
            self._prompt = digest(position.path, how, fingerprint(said, name="the prompt"))
        except Unstorable:
            self._prompt = digest(position.path, how)
        # These only choose among the replies to one prompt, which threads ask for in any order.
        system, outputs = (
            digest(kind, [each.content for each in messages if each.type == kind])
            for kind in ("system", "tool")
        )
        self._details = {system, outputs, digest(options.get("tools"), options.get("response_format"))}
        self._position, self._journal = position, position.task.journal
        with self._journal.lock:
            if self._prompt not in position.replies:
                stored = takewhile(bool, (self._journal.memos.get(self._memo(n)) for n in count()))
                position.replies[self._prompt] = [decode(data, name=_NAME) for data in stored if data]
            left = position.replies[self._prompt]
            self.recorded: Any = None
            # With no sent call left to meet, the model decides afresh on outputs that have changed.
            bound = bool(left and position.task.unmet())
            if fitting := [n for n, (details, _) in enumerate(left) if bound or outputs in details]:
                best = max(fitting, key=lambda n: len(self._details.intersection(left[n][0])))
                self.recorded = left.pop(best)[1]

    def keep(self, value: Any) -> None:
        """Numbered only now: a call that failed and was tried again may succeed at once in a replay."""
        try:
            data = encode((sorted(self._details), value), name=_NAME)
        except Unstorable:
            return  # a replay asks again, and is stopped if that leads to other effects
        with self._journal.lock:
            while (memo := self._memo(self._position.nth(self._prompt))) in self._journal.memos:
                pass
            self._position.task.replies[memo] = data
            self._position.unsaved_replies.append(memo)

    def _memo(self, number: int) -> str:
        return digest(self._prompt, number)
