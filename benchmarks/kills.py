"""Kills and freezes real workers while they call a receiver, then counts what the receiver applied.

python -m benchmarks.kills --kills 1000 --freezes 100
python -m benchmarks.kills --emulators --kills 200
"""

import argparse
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks import provider, shop
from onceward import App
from onceward.settings import Settings
from onceward.storage.layout import run_lanes

LONGEST_FREEZE = shop.SETTLE_AFTER - 1  # the condition of the look-up guarantee
_KIND_OF = {"charge": "key", "ship": "lookup", "mail": "neither"}

# Workers are forked from a parent that has done their imports, so a new one is ready at once.
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    ["benchmarks.shop", "onceward.app", "onceward.workers.worker", "onceward.workers.polling"]
)


def work(home):
    logging.disable(logging.WARNING)
    app_at(home).work(threads=2)


def app_at(home):
    return App({"shop": shop.graph}, settings=Settings(home=home, lease_seconds=0.6, retry_seconds=0.1))


class Embedded:
    backlog = 60

    def __init__(self, folder):
        self.folder, self.app, self.workers = folder, app_at(folder), {}

    def __enter__(self):
        for _ in range(3):
            self._hire()
        return self

    def __exit__(self, *_):
        for worker in self.workers.values():
            worker.kill()
            worker.join()

    def start(self, order, input):
        self.app.submit("shop", input, thread_id=order)

    def kill(self, pid, then):
        worker = self.workers.pop(pid)
        worker.kill()
        worker.join()
        then()
        worker.close()
        self._hire()

    def freeze(self, pid, order, then, rng):
        """Returns whether another worker took the step over. None can if SQLite's write lock froze too."""
        os.kill(self.workers[pid].pid, signal.SIGSTOP)
        thaw = time.monotonic() + LONGEST_FREEZE
        try:
            then()
            held, taken = self._leases(order), False
            while held and not taken and time.monotonic() < thaw - 0.3:
                time.sleep(0.02)
                taken = self._leases(order) != held
            time.sleep(rng.random() * 0.1)
            return taken
        finally:
            os.kill(pid, signal.SIGCONT)

    def _leases(self, order):
        return [slot.lease for slot in self.app.thread(order).head.run.slots if slot.lease]

    def _hire(self):
        worker = _forks.Process(target=work, args=(self.folder,), daemon=True)
        worker.start()
        self.workers[worker.pid] = worker


class Emulated:
    backlog = 6

    def __init__(self, deployment):
        self.deployment, self.app = deployment, deployment.app

    def start(self, order, input):
        self.deployment.start("shop", input, order)

    def kill(self, pid, then):
        (function,) = (each for each in self.deployment.functions if each.pid == os.getpgid(pid))
        function.kill()
        then()
        self.deployment.restart(function)


@contextmanager
def emulated(folder):
    from tests.support.stack import deployed

    graphs = {"shop": f"{shop.__file__}:graph"}
    with deployed(graphs, folder, ONCEWARD_LEASE_SECONDS="3", ONCEWARD_RETRY_SECONDS="0.2") as deployment:
        yield Emulated(deployment)


class Trial:
    def __init__(self, fleet, receiver, armed, seed):
        self.fleet, self.app, self.receiver, self.armed = fleet, fleet.app, receiver, armed
        self.port, self.rng = receiver.recv(), random.Random(seed)
        self.orders, self.counts = [], Counter()

    def strike(self, kills, freezes):
        while kills or freezes:
            self.armed.release()
            pid, call, moment = self._next_call()
            if moment == provider.ANSWERED:  # while the outcome or the step is being stored
                time.sleep(self.rng.random() ** 2 * 0.004)
            if self.rng.randrange(kills + freezes) < kills:
                self.fleet.kill(pid, lambda: self.receiver.send("killed"))
                self.counts[f"kills {moment}"] += 1
                kills -= 1
            elif self.fleet.freeze(pid, call.split()[1], lambda: self.receiver.send("frozen"), self.rng):
                self.counts["takeovers from a frozen worker"] += 1
                freezes -= 1
            else:
                self.counts["freezes that led to no takeover"] += 1

    def finish(self):
        """Wait for every run, and settle each dead letter by what the receiver's ledger says."""
        left, patience = self.orders, time.monotonic() + 180
        while left and time.monotonic() < patience:
            time.sleep(0.2)
            self.app.sweep(grace=10)
            left = [order for order in left if not self._attend(order)]
        ledger = shop.ask(self.port, verb="ledger")
        self.counts.update({"runs": len(self.orders), "stuck runs": len(left), "effects": len(ledger)})
        self.counts["duplicates"] = sum(len(receipts) - 1 for receipts in ledger.values())
        self.counts.update({"lost effects": 0, **{f"needed a person: {kind}": 0 for kind in shop.KINDS}})
        for order in set(self.orders).difference(left):
            for kind, receipt in zip(shop.KINDS, self.app.get(order).values["receipts"], strict=True):
                self.counts["lost effects"] += receipt not in ledger.get(f"{kind} {order}", ())
        return self.counts

    def _next_call(self):
        patience = time.monotonic() + 180
        while time.monotonic() < patience:
            if self.app.backend.store.count(run_lanes(["running"]), limit=100) < self.fleet.backlog:
                self.orders.append(order := f"order-{len(self.orders)}")
                self.fleet.start(order, {"port": self.port, "order": order})
            if self.receiver.poll(1 / self.fleet.backlog):
                return self.receiver.recv()
        raise TimeoutError("the workers have stopped calling")

    def _attend(self, order):
        try:
            run = self.app.get(order)
        except LookupError:  # its start message is still on its way
            return False
        if run.status == "dead":
            self.counts[f"needed a person: {_KIND_OF[run.next[0]]}"] += 1
            for effect in self.app.effects(order):
                if effect.state in ("sending", "unknown"):
                    receipt = shop.ask(self.port, verb="find", call=f"{_KIND_OF[effect.name]} {order}")
                    self.app.settle(order, "applied" if receipt else "not_applied", result=receipt)
            self.app.retry(order)
        return run.status == "done"


def measure(kills, freezes=0, *, emulators=False, seed=0):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (ours, theirs), armed = _forks.Pipe(), _forks.Semaphore(0)
        receiver = _forks.Process(target=provider.serve, args=(theirs, armed, seed), daemon=True)
        receiver.start()
        stack.callback(receiver.kill)
        trial = Trial(stack.enter_context((emulated if emulators else Embedded)(folder)), ours, armed, seed)
        trial.strike(kills, freezes)
        return trial.finish()


def failures(counts):
    never = "duplicates", "lost effects", "stuck runs", "needed a person: key", "needed a person: lookup"
    return {name: counts[name] for name in never if counts[name]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--freezes", type=int, default=0, help="takeovers from a worker held by SIGSTOP")
    parser.add_argument("--emulators", action="store_true", help="kill the step functions of the stack")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.emulators and options.freezes:
        parser.error("--freezes is for embedded workers")
    for name in [name for name in os.environ if name.startswith("ONCEWARD_")]:
        del os.environ[name]  # its dead letters must not reach a real alert channel
    began = time.monotonic()
    counts = measure(options.kills, options.freezes, emulators=options.emulators, seed=options.seed)
    for name, number in sorted(counts.items()):
        print(f"{number:7,} {name}")
    print(f"in {time.monotonic() - began:.0f} s")
    sys.exit(bool(failures(counts)))


if __name__ == "__main__":
    main()
