"""Asks a graph's edges where they lead on a given state, without running a node."""

from collections.abc import Collection, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphBubbleUp
from langgraph.types import Send

from onceward.effects.position import here
from onceward.errors import Refused
from onceward.stepping.call_numbers import call_fingerprint
from onceward.stepping.capture import Channels
from onceward.stepping.loops import ASYNC
from onceward.upstream import CONFIG_KEY_READ, CONFIG_KEY_SEND, TASKS, patch_configurable

Writes = list[tuple[str, Any]]


@dataclass
class Edges:
    nodes: Mapping[str, Any]
    channels: Channels
    config: RunnableConfig
    awaited: bool = False

    def of(self, node: str) -> Writes:
        """What the node's edges and routers write. A `Command` that the node returned is not among them."""
        writes: Writes = []
        config = patch_configurable(
            {**self.config, "callbacks": None}, {CONFIG_KEY_SEND: writes.extend, CONFIG_KEY_READ: self._read}
        )
        context = copy_context()
        context.run(here.set, None)  # a router's effect is then refused, and not sent
        for writer in self.nodes[node].writers:
            if self.awaited:
                context.run(ASYNC.run, writer.ainvoke(None, config))
            else:
                context.run(writer.invoke, None, config)
        return writes

    def of_all(self, nodes: Sequence[str]) -> Writes | None:
        """None if a router cannot run here."""
        try:
            return [write for node in nodes for write in self.of(node)]
        except (Exception, GraphBubbleUp):
            return None

    def _read(self, select: str | Sequence[str], fresh: bool = False) -> Any:
        wanted = [select] if isinstance(select, str) else select
        found = {key: self.channels[key] for key in wanted if key in self.channels}
        values = {key: channel.get() for key, channel in found.items() if channel.is_available()}
        return values.get(select) if isinstance(select, str) else values


def sends_in(writes: Writes) -> list[Send]:
    found = [value for channel, value in writes if channel == TASKS]
    return [send for value in found for send in (value if isinstance(value, list) else [value])]


def course(writes: Writes) -> list[str]:
    """Where these writes lead, whatever the `Send`s carry."""
    return [value.node if isinstance(value, Send) else channel for channel, value in writes]


def _parts(send: Send) -> dict[Any, bytes]:
    parts = send.arg if isinstance(send.arg, dict) else {None: send.arg}
    return {key: call_fingerprint(value) for key, value in parts.items()}


class PendingSends:
    """A `Send` holds a copy of what its task needs, which a correction of the state would miss.

    Make this before the channels are corrected, and call `correct` afterwards.
    """

    def __init__(self, edges: Edges, ran: Sequence[str]) -> None:
        channel = edges.channels.get(TASKS)
        self.sends: list[Send] = list(channel.get()) if channel and channel.is_available() else []
        self._edges, self._ran = edges, ran
        self._routed = [(it.node, _parts(it)) for it in sends_in((self.sends and edges.of_all(ran)) or [])]

    def correct(self, was: Mapping[str, bytes], finished: Collection[int]) -> bool:
        """`was` has the old fingerprints of the keys that changed. Returns whether a `Send` changed."""
        left = [index for index in range(len(self.sends)) if index not in finished]
        if not (left and was):
            return False
        if len(self._routed) == len(self.sends) and all(
            self._routed[index] == (self.sends[index].node, _parts(self.sends[index])) for index in left
        ):
            new = self._from_routers(left)
        else:
            new = self._by_key(left, was)
        if new:
            self._edges.channels[TASKS].update([new.get(index, it) for index, it in enumerate(self.sends)])
        return bool(new)

    def _from_routers(self, left: Sequence[int]) -> dict[int, Send]:
        sends, sender = sends_in(self._edges.of_all(self._ran) or []), ", ".join(self._ran)
        if [each.node for each in sends] != [each.node for each in self.sends]:
            raise Refused(
                f"on the corrected state, {sender} would not send the same {len(self.sends)} tasks, and a "
                "correction cannot add or drop one. To drop one that failed, skip its node"
            )
        old, new = [parts for _, parts in self._routed], [_parts(each) for each in sends]
        changed = {index for index in range(len(sends)) if old[index] != new[index]}
        done = sorted(changed.difference(left))
        lost = {part for index in done for part in old[index].items() - new[index].items()}
        if any(lost & (new[index].items() - old[index].items()) for index in left):
            raise Refused(
                "the correction hands the work of a finished task to another: keep the items' order"
            )
        if done and len(changed) < len(sends):  # a change to them all has a cause that they share
            raise Refused(f"the correction changes the input of send {done[0]}, which has already finished")
        return {index: sends[index] for index in changed.intersection(left)}

    def _by_key(self, left: Sequence[int], was: Mapping[str, bytes]) -> dict[int, Send]:
        """A node made these, and cannot be asked again. Only a plain copy of a key can be recognised."""
        new, channels = {}, self._edges.channels
        for index in left:
            send = self.sends[index]
            if copies := [key for key, mark in _parts(send).items() if was.get(key) == mark]:
                arg = send.arg | {key: channels[key].get() for key in copies}
                new[index] = Send(send.node, arg, timeout=send.timeout)
        if not new:
            raise Refused(
                f"the input of node {self.sends[left[0]].node} cannot be corrected: it is in a Send that "
                f"{', '.join(self._ran)} made, which holds no copy of {', '.join(map(repr, was))}. "
                "To change it, cancel the run and fork it from an earlier checkpoint"
            )
        return new
