"""Each takes one safeguard out of the production code, to show that the simulator would notice."""

from msgspec.structs import replace

from onceward.effects.call import EffectCall
from onceward.effects.journal import Journal
from onceward.workers.lease import Lease

_fenced = Lease._apply


def _unfenced(lease, change, edit, mutations):
    slots = change.run.slots
    if slots and not any(slot.lease == lease.token for slot in slots):
        slots[0].lease = lease.token
    return _fenced(lease, change, edit, mutations)


def _intend_in_memory(journal, record, claim):
    if claim:
        journal.fence.write(claim)
    journal.in_flight += 1
    journal._index(record)


def _let_the_node_see(call, record, error):
    call.journal.land(replace(record, state="unknown", doubted_at=call.clock.now()))
    raise error


REMOVALS = {
    "fence": (Lease, "_apply", _unfenced),
    "intent": (Journal, "intend", _intend_in_memory),
    "block": (EffectCall, "_doubt", _let_the_node_see),
}
