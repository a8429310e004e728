"""The `store` key of langgraph.json."""

import atexit
import inspect
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, cast

import msgspec
from langgraph.store.base import BaseStore, TTLConfig

from onceward.errors import Refused
from onceward.graphs.project import CONFIG
from onceward.graphs.registry import Graphs
from onceward.state.memory.index import SemanticIndex


class _IndexKeys(msgspec.Struct):
    embed: str
    dims: int | None = None
    fields: list[str] | None = None


class _TTLKeys(msgspec.Struct):
    default_ttl: float | None = None
    refresh_on_read: bool = True


class _StoreKeys(msgspec.Struct):
    index: _IndexKeys | None = None
    ttl: _TTLKeys | None = None
    path: str | None = None


class StoreConfig(NamedTuple):
    semantic_index: SemanticIndex | None
    ttl: TTLConfig | None
    custom: BaseStore | None
    """The store that `path` names, for the graphs that have none."""


def read_store_config(graphs: Graphs) -> StoreConfig:
    try:
        keys = msgspec.convert(graphs.config.get("store") or {}, _StoreKeys)
    except msgspec.ValidationError as error:
        raise Refused(f'bad "store" in {CONFIG}: {error}') from None
    index = None
    if keys.index:
        embed = graphs.variable(keys.index.embed) if ".py:" in keys.index.embed else keys.index.embed
        index = SemanticIndex({"embed": embed, "dims": keys.index.dims, "fields": keys.index.fields})
    ttl = cast(TTLConfig, msgspec.structs.asdict(keys.ttl)) if keys.ttl else None
    return StoreConfig(index, ttl, _opened(graphs.variable(keys.path)) if keys.path else None)


def _opened(value: Any) -> BaseStore:
    if callable(value) and not isinstance(value, BaseStore):
        value = value()
    if isinstance(value, AbstractContextManager):
        manager, value = value, value.__enter__()
        atexit.register(manager.__exit__, None, None, None)
    if isinstance(value, BaseStore):
        return value
    if inspect.iscoroutine(value):
        value.close()
    raise Refused(
        f'"store.path" in {CONFIG} must be a BaseStore, or a sync function or context manager for one. '
        "Open an async store in the graph's factory, and compile the graph with it"
    )
