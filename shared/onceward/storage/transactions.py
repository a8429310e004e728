"""Splits work that need not be atomic into commits that the store takes."""

from collections.abc import Iterable

from onceward.storage.ports import MAX_COMMIT_MUTATIONS, Check, Delete, Mutation, Store

BATCH_BYTES = 16 * 2**20
BATCH_MUTATIONS = MAX_COMMIT_MUTATIONS // 4


def weight(mutation: Mutation) -> int:
    return 0 if isinstance(mutation, Check | Delete) else len(mutation.row.value)


def commit_in_batches(store: Store, mutations: Iterable[Mutation]) -> None:
    batch: list[Mutation] = []
    size = 0
    for mutation in mutations:
        if batch and (len(batch) >= BATCH_MUTATIONS or size + weight(mutation) > BATCH_BYTES):
            store.commit(batch)
            batch, size = [], 0
        batch.append(mutation)
        size += weight(mutation)
    if batch:
        store.commit(batch)
