"""A graph, made ready to be stepped."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel
from langgraph.runtime import RunControl, Runtime

from onceward.graphs.registry import Graphs
from onceward.stepping import patches
from onceward.stepping.graph_stores import GraphStores
from onceward.stepping.loops import needs_async
from onceward.stepping.task_tracking import OURS
from onceward.storage.ports import Backend
from onceward.upstream import CONF, CONFIG_KEY_RUNTIME, coerce_context, ensure_config

Graph = Pregel[Any, Any, Any, Any]


class PreparedGraph:
    def __init__(self, name: str, graph: Graph, graphs: Graphs, stores: GraphStores) -> None:
        patches.install()
        self.name, self.graph, self.graphs = name, graph, graphs
        self.is_async = needs_async(graph)
        self.store, self.cache = stores.store_for(name, graph), stores.cache_for(name, graph)

    @contextmanager
    def opened(self, thread_id: str, options: bytes) -> Iterator["PreparedGraph"]:
        """The graph that one invocation runs. `options` are its run's encoded config and context."""
        yield self

    def configure(self, thread_id: str, config: Mapping[str, Any] | None, context: Any) -> RunnableConfig:
        """What `Pregel.stream` sets up before its loop."""
        given: Any = dict(config or {})
        given[CONF] = {**given.get(CONF, {}), "thread_id": thread_id, OURS: True}
        merged = ensure_config(self.graph.config, given)
        merged[CONF][CONFIG_KEY_RUNTIME] = Runtime(
            context=coerce_context(self.graph.context_schema, context),
            store=self.store,
            control=RunControl(),
        )
        return merged


class PreparedGraphs:
    """Prepares each graph when it is first needed."""

    def __init__(self, graphs: Graphs, backend: Backend) -> None:
        self.graphs, self.stores = graphs, GraphStores(graphs, backend)
        self._prepared: dict[str, PreparedGraph] = {}

    def __call__(self, name: str) -> PreparedGraph:
        if name not in self._prepared:
            self._prepared[name] = PreparedGraph(name, self.graphs[name], self.graphs, self.stores)
        return self._prepared[name]
