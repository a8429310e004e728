"""The loops of graphs that run inside a step."""

from typing import Any

from onceward.stepping.missing_nodes import require_nodes
from onceward.stepping.task_tracking import OURS
from onceward.upstream import CONF, CONFIG_KEY_RESUMING, loop_module


def install() -> None:
    first = loop_module.PregelLoop._first

    def check_subgraph(loop: Any, **kwargs: Any) -> Any:
        if loop.is_nested and OURS in loop.config[CONF] and loop.config[CONF].get(CONFIG_KEY_RESUMING):
            require_nodes(loop.checkpoint["channel_values"], loop.specs, loop.nodes)
        return first(loop, **kwargs)

    loop_module.PregelLoop._first = check_subgraph  # type: ignore[method-assign,assignment]
