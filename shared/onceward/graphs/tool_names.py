"""The tools that langgraph.json names, under "onceward", as effects or as repeatable."""

from collections.abc import Mapping
from typing import Any, Self

import msgspec

from onceward.errors import Refused

_EXAMPLE = '{"effects": ["send_email"], "repeatable": ["search"]}'


class ToolNames(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    effects: frozenset[str] = frozenset()
    repeatable: frozenset[str] = frozenset()

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """`config` is all of langgraph.json."""
        ours = config.get("onceward", {})
        if not isinstance(ours, dict):
            raise Refused('"onceward" in langgraph.json must be an object')
        try:
            names = msgspec.convert(ours.get("tools", {}), cls)
        except msgspec.ValidationError as error:
            raise Refused(f"onceward.tools in langgraph.json must be like {_EXAMPLE}: {error}") from None
        for name in sorted(names.effects | names.repeatable):
            if not name or name != name.strip() or "*" in name:
                raise Refused(f"onceward.tools in langgraph.json takes tools' exact names, not {name!r}")
            if name in names.effects and name in names.repeatable:
                raise Refused(f"langgraph.json names the tool {name!r} both as an effect and as repeatable")
        return names
