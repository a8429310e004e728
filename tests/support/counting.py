"""A store that counts what it returns and is given, so that tests can bound the cost of a call."""

from collections import Counter


class Counting:
    def __init__(self, store):
        self.store, self.counts, self.commits = store, Counter(), []

    def __getattr__(self, name):
        return getattr(self.store, name)

    def read(self, *args, **options):
        rows = self.store.read(*args, **options)
        self.counts.update(reads=1, rows=len(rows))
        return rows

    def scan(self, *args, **options):
        entries = self.store.scan(*args, **options)
        self.counts.update(scans=1, entries=len(entries))
        return entries

    def commit(self, mutations):
        self.store.commit(mutations)
        self.commits.append(mutations)

    def reset(self):
        self.counts.clear()
        self.commits.clear()


class InBulk:
    """Gathers the commits that make new threads, which read nothing, and writes them many at a time."""

    def __init__(self, store):
        self.store, self.mutations = store, []

    def commit(self, mutations):
        self.mutations += mutations
        if len(self.mutations) > 2000:
            self.flush()

    def flush(self):
        self.store.commit(self.mutations)
        self.mutations = []
