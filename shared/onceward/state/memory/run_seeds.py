"""Seeds that a factory made for one run. They may be one customer's, so no other run may see them."""

from collections.abc import Iterable
from copy import copy
from typing import Any

from langgraph.store.base import GetOp, ListNamespacesOp, Op, PutOp, Result, SearchOp
from langgraph.store.memory import InMemoryStore

from onceward.state.memory.store import DurableStore
from onceward.util.bridge import INLINE, Bridge


class StoreWithRunSeeds(DurableStore):
    """Shows the seeds wherever the durable memory has no item of the same name. They are never stored."""

    def __init__(self, durable: DurableStore, seeds: InMemoryStore) -> None:
        super().__init__(durable.locate, durable.index, durable.ttl_config, durable.semantic_search)
        self._seeds = copy(seeds)  # inside a run, the object itself passes its calls on to this one

    async def _batch(self, bridge: Bridge, ops: list[Op]) -> list[Result]:
        whole = [_from_the_start(op) for op in ops]
        results: list[Any] = await super()._batch(bridge, whole)
        for at, op in enumerate(ops):
            if isinstance(op, PutOp):
                self._seeds.batch([op._replace(value=None)])
            elif isinstance(op, GetOp):
                results[at] = results[at] or self._seeds.batch([op])[0]
            elif isinstance(op, ListNamespacesOp):
                seeded = {
                    namespace[: op.max_depth] for namespace, items in self._seeds._data.items() if items
                }
                listed = seeded.intersection(
                    await self._ask_seeds(bridge, op._replace(offset=0, limit=2**62))
                )
                results[at] = sorted({*results[at], *listed})[op.offset : op.offset + op.limit]
            else:
                found = [*await self._search_seeds(bridge, op), *results[at]]
                found.sort(key=lambda item: (item.score is None, -(item.score or 0)))
                results[at] = found[op.offset : op.offset + op.limit]
        return results

    async def _search_seeds(self, bridge: Bridge, op: SearchOp) -> list[Any]:
        found = await self._ask_seeds(bridge, op._replace(offset=0, limit=2**62))
        stored = await super()._batch(bridge, [GetOp(item.namespace, item.key, False) for item in found])
        return [item for item, hidden_by in zip(found, stored, strict=True) if hidden_by is None]

    async def _ask_seeds(self, bridge: Bridge, op: Op) -> Iterable[Any]:
        results: Any = self._seeds.batch([op]) if bridge is INLINE else await self._seeds.abatch([op])
        return list(results[0])


def _from_the_start(op: Op) -> Op:
    if isinstance(op, SearchOp | ListNamespacesOp):
        return op._replace(offset=0, limit=op.offset + op.limit)
    return op
