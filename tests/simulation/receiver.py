"""The outside world. Effects are counted here, where they happen."""

from collections import Counter, defaultdict
from itertools import count

from onceward import NotApplied

KEY_LIFETIME, SETTLE_AFTER, LONGEST_TRANSIT = 1000, 60, 15


class HttpError(Exception):
    def __init__(self, status):
        self.status_code = status


class Receiver:
    def __init__(self, world):
        self.world = world
        self.live = {}
        """By operation, the receipt of the application that has not been undone."""
        self.issued = defaultdict(list)
        self.undone = []
        self.under_way = Counter()
        self._answers = {}
        self._receipts = count(1)

    async def call(self, process, operation, key=None, undoes=None):
        world, rng = self.world, self.world.rng
        self.under_way[operation] += 1
        try:
            process.boundary("before send", weight=3)
            if world.fault("connection refused"):
                raise ConnectionRefusedError
            if world.fault("throttled"):
                raise HttpError(429)
            if world.fault("timeout before applying"):
                raise TimeoutError
            if world.fault("applied after the timeout"):
                self.under_way[operation] += 1
                world.clock.after(
                    rng.uniform(0, LONGEST_TRANSIT), lambda: self._arrive(operation, key, undoes)
                )
                raise TimeoutError
            receipt = self._answer(operation, key, undoes)
        finally:
            self.under_way[operation] -= 1
        if world.fault("slow reply"):
            await process.wait(rng.uniform(0, 8))
        process.boundary("after send", weight=5)
        if world.fault("timeout after applying"):
            raise TimeoutError
        if world.fault("conflict after applying"):
            raise HttpError(409)
        if receipt is None:
            raise NotApplied("declined")
        return receipt

    def find(self, process, operation):
        process.boundary("before look-up")
        if self.world.fault("outage"):
            raise TimeoutError
        found = self.live.get(operation)
        process.boundary("after look-up", weight=3)
        return found

    def _arrive(self, operation, key, undoes):
        self.under_way[operation] -= 1
        self._answer(operation, key, undoes)

    def _answer(self, operation, key, undoes):
        world = self.world
        receipt, since = self._answers.get(key, (None, 0))
        if key is None or world.clock.now >= since + KEY_LIFETIME:
            receipt = self._undo(operation, undoes) if undoes else self._apply(operation)
            self._answers[key] = receipt, world.clock.now
        return receipt

    def _apply(self, operation):
        if operation.endswith("declined"):
            return None
        self.world.require(operation not in self.live, "duplicate", f"{operation} was applied twice")
        receipt = self.live[operation] = next(self._receipts)
        self.issued[operation].append(receipt)
        self.world.counts["effects applied"] += 1
        return receipt

    def _undo(self, operation, receipt):
        self.world.require(
            self.live.pop(operation, None) == receipt, "duplicate", f"{operation} undone twice"
        )
        self.undone.append(receipt)
        self.world.counts["effects undone"] += 1
        return receipt
