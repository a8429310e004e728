"""Which call this is, among the calls of its effect at its position that have equal arguments."""

import re
from typing import Any

from onceward.effects.model import EffectRecord
from onceward.effects.own_loops import call_site
from onceward.effects.position import Position
from onceward.effects.spec import EffectSpec
from onceward.effects.traits import Traits, assigned_by, differences, traits_of

_WIDEST_GAP = 32
_ORDINAL = re.compile(r"^(subgraph|call) \d+")


class CallIdentity:
    def __init__(
        self, position: Position, spec: EffectSpec, fingerprint: bytes, receiver: Any, injected: Traits
    ) -> None:
        self._position, self._journal = position, position.task.journal
        self._kind = "effect", spec.name, fingerprint
        assigned = assigned_by(spec.function)
        self.traits = {name: mark for name, mark in traits_of(receiver).items() if name not in assigned}
        self.traits |= injected
        with self._journal.lock:
            self._number = position.numbering.take(self._kind, self._choose_number())
        self.id = position.id_of(self._kind, self._number)
        self._site = call_site(position.runner)
        position.sites.setdefault(self.id, self._site)  # not a fallback's, as a loop starts from the first

    def _record(self, number: int) -> EffectRecord | None:
        return self._journal.records.get(self._position.id_of(self._kind, number))

    def _choose_number(self) -> int:
        """Equal calls are numbered in turn, but none takes the number of another receiver's record."""
        unused = []
        for number in self._position.numbering.free(self._kind):
            record = self._record(number)
            if record and not differences(record.traits, self.traits):
                return number
            if record is None:
                unused.append(number)
                # Calls that ran side by side may have left a gap, with this one's record beyond it.
                if not (self.traits and self._position.task.ahead) or len(unused) > _WIDEST_GAP:
                    break
        return unused[0]

    def give_back(self) -> None:
        """The next equal call is this one again."""
        self._position.numbering.give_back(self._kind, self._number)

    def earlier(self) -> list[EffectRecord]:
        """The latest applied calls that this attempt has made here, and that this one is equal to."""
        records = map(self._record, self._position.numbering.taken(self._kind)[-_WIDEST_GAP:])
        applied = [each for each in records if each and each.state == "applied"]
        return [each for each in applied if not differences(each.traits, self.traits)]

    def is_own_retry(self) -> bool:
        """Whether the user's own retry loop seems to be making an applied call again."""
        sites = [self._position.sites.get(each.id) for each in self.earlier()]
        return any(site and self._site.repeats(site) for site in sites) or self._is_in_retried_call()

    def _is_in_retried_call(self) -> bool:
        """The same, where the loop is around a subgraph or a `@task`, each call of which is a position."""
        position = self._position
        for other in self._journal.of_task(position.task.name) if position.parent else ():
            equal = (other.name, other.fingerprint) == self._kind[1:] and other.state == "applied"
            if not equal or len(other.path) != len(position.path) or differences(other.traits, self.traits):
                continue
            forks = [n for n, each in enumerate(other.path) if each != position.path[n]]
            if forks and all(
                _ORDINAL.sub("", other.path[n]) == _ORDINAL.sub("", position.path[n]) for n in forks
            ):
                caller = next((each for each in position.lineage() if len(each.path) <= forks[0]), None)
                if caller and call_site(caller.runner, whole=True).is_retried:
                    return True
        return False

    def unlike(self, recorded: list[EffectRecord]) -> str:
        """In words, why this call is none of those."""
        equal = (each for each in recorded if (each.name, each.fingerprint) == self._kind[1:])
        other = next((differences(each.traits, self.traits) for each in equal), None)
        return f"for another receiver ({', '.join(other)})" if other else "with other arguments or first"
