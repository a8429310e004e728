"""Tells apart the stores that a factory keeps, such as one for each tenant.

An object has no name that another process would know, so a store is named by where the factory keeps it.
"""

import gc
import inspect
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any
from weakref import WeakSet

from langgraph.pregel import Pregel
from langgraph.store.memory import InMemoryStore

from onceward.errors import Fatal
from onceward.graphs.factories import Factory

_CACHED_FUNCTION = type(lru_cache(len))


class UnnamedStores:
    """The stores of one factory that have no name. They share one memory, which is right if each is new."""

    def __init__(self) -> None:
        self._seen: WeakSet[InMemoryStore] = WeakSet()
        self._count = 0
        self._reused = False

    def admit(self, graph: str, store: InMemoryStore) -> None:
        self._reused |= store in self._seen
        self._count += store not in self._seen
        self._seen.add(store)
        if self._reused and self._count > 1:
            raise Fatal(
                f"the factory of graph {graph!r} keeps several InMemoryStores where Onceward cannot tell "
                "them apart: keep them in a dict in its module, with a text key for each",
                cause="stores cannot be told apart",
            )


def kept_as(factory: Factory, store: InMemoryStore) -> str | None:
    """Its key in a dict or a cache, its variable if the factory names several, or else "".

    None if the factory does not keep it, as far as can be seen.
    """
    function = inspect.unwrap(factory.function)
    variables = dict(getattr(function, "__globals__", {}))
    if inspect.isfunction(function):
        variables |= inspect.getclosurevars(function).nonlocals
    entries = (entry for value in variables.values() for entry in _entries(value))
    if keys := [repr(key) for key, value in entries if _store_in(value) is store]:
        return f"[{min(keys)}]"
    if not any(_store_in(value) is store for value in variables.values()):
        return None
    names = (*function.__code__.co_names, *function.__code__.co_freevars)
    named = {name: _store_in(variables.get(name)) for name in names}
    if len({id(each) for each in named.values() if isinstance(each, InMemoryStore)}) < 2:
        return ""
    return "." + min((name for name, each in named.items() if each is store), default="")


def _entries(value: Any) -> Iterator[tuple[Any, Any]]:
    if issubclass(type(value), dict):
        yield from list(value.items())
    elif type(value) is _CACHED_FUNCTION:
        # It has no way to list what it holds. A bounded one refers to each key and then to its result.
        parts = gc.get_referents(value)
        yield from pairwise(parts)
        yield from (entry for part in parts if type(part) is dict for entry in list(part.items()))


def _store_in(value: Any) -> object:
    return value.store if issubclass(type(value), Pregel) else value
