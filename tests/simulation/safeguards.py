"""Each takes one safeguard out of the production code, to show that the simulator would notice."""

from msgspec.structs import replace

from onceward.effects.call import EffectCall
from onceward.effects.journal import Journal
from onceward.effects.own_loops import CallSite
from onceward.stepping.running_subgraph import RunningSubgraph
from onceward.workers.lease import Lease
from tests.simulation.process import Process, Timer

_fenced = Lease._slot


def _unfenced(lease, change):
    slots = change.run.slots
    # It is asked again after the edit, to see whether the lease was kept. That answer must be true.
    if slots and not _fenced(lease, change) and getattr(lease, "asked_of", None) is not change:
        slots[0].lease = lease.token
    lease.asked_of = change
    return _fenced(lease, change)


def _intend_in_memory(journal, record, claim):
    if claim:
        journal.fence.write(claim)
    journal.in_flight += 1
    journal._index(record)


def _let_the_node_see(call, record, error):
    call.journal.land(replace(record, state="unknown", doubted_at=call.clock.now()))
    raise error


REMOVALS = {
    "fence": (Lease, "_slot", _unfenced),
    "intent": (Journal, "intend", _intend_in_memory),
    "block": (EffectCall, "_doubt", _let_the_node_see),
    "own-loop": (CallSite, "repeats", lambda site, earlier: False),
    "inner-progress": (RunningSubgraph, "load", lambda subgraph: None),
    "timer": (Process, "later", lambda process, seconds, function: Timer(process, None)),
}
