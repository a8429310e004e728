"""Finds the nodes that a stored checkpoint waits for and that a deploy has since removed."""

from collections.abc import Mapping
from typing import Any

from onceward.errors import Fatal
from onceward.upstream import TASKS

_BRANCH = "branch:to:"


class MissingNode(Fatal):
    kind = "missing_node"

    def __init__(self, node: str) -> None:
        super().__init__(
            f"the run is at node {node!r}, which the deployed graph does not have. "
            "Deploy the node again and retry, or cancel the run",
            cause=f"node {node} is missing",
        )


def require_nodes(values: Mapping[str, Any], specs: Mapping[str, Any], nodes: Mapping[str, Any]) -> None:
    """LangGraph skips a pending node that it does not know, and would call the run done."""
    for channel, value in values.items():
        if channel not in specs and channel.startswith(_BRANCH):
            raise MissingNode(channel.removeprefix(_BRANCH))
        if channel not in specs and channel.startswith("join:") and _has_arrivals(value):
            raise MissingNode(channel.removeprefix("join:"))
    for send in values.get(TASKS, ()):
        if send.node not in nodes:
            raise MissingNode(send.node)


def _has_arrivals(barrier: Any) -> bool:
    return bool(barrier[0] if isinstance(barrier, tuple | list) else barrier)
