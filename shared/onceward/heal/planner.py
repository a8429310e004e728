"""Decides what a call tries next: by a learned repair, by the critic's advice, or by rule."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from onceward import telemetry
from onceward.heal import critic, privacy
from onceward.heal.health import Health
from onceward.heal.learned import ADVICE
from onceward.heal.progress import BUDGET, CallProgress, Choice
from onceward.heal.spec import CACHE_SOURCE, HealingSpec, digest, label
from onceward.util.bridge import Bridge

_CACHE = Choice("cache", CACHE_SOURCE)


class Planner:
    def __init__(
        self,
        spec: HealingSpec,
        asked: dict[str, Any],
        progress: CallProgress,
        health: Health,
        *,
        can_wait: bool,
    ) -> None:
        self.spec, self.asked, self.progress, self.health = spec, asked, progress, health
        self.can_wait = can_wait
        self.board = health.board
        self.admitted: set[str] = set()
        """A call that got past a breaker may finish its repairs there, as they can close it."""
        self.closed_to_us: set[str] = set()
        self.turned_away: set[str] = set()

    async def choose(self, bridge: Bridge) -> Choice | None:
        await bridge.blocking(self.health.refresh)
        if self.progress.repairs_left <= 0:
            return None
        advised = await self._advice(bridge) if self._worth_asking() else None
        if not advised and not self.progress.failures and self.health.state(self.spec.name).free_at() == 0:
            return self._take(None)  # the healthy path, on which nothing blocks
        return await bridge.blocking(self._take, advised)

    def _take(self, advised: Choice | None) -> Choice | None:
        for choice in self._candidates(advised):
            if choice.strategy == "cache":
                if self.health.cached() and all(f.choice.strategy != "cache" for f in self.progress.failures):
                    return choice
            elif self.may_send(choice.source):
                turns = [f.choice.turn + 1 for f in self.progress.failures if _same(f.choice, choice)]
                return replace(choice, turn=max(turns, default=self.progress.first_turn))
        return None

    def may_send(self, source: str) -> bool:
        if self.is_free(source) and (source in self.admitted or self.health.admit(source)):
            self.admitted.add(source)
            return True
        self.closed_to_us.add(source)
        return False

    def is_free(self, source: str) -> bool:
        state = self.health.state(source)
        free = self.board.clock.now() >= (state.held_until if source in self.admitted else state.free_at())
        # Waiting spends no repair, so only a run, whose patience has a limit, may come back to a source.
        if self.told_to_wait(source) and (source in self.turned_away or not self.can_wait):
            return False
        return free and self.board.clock.now() >= self.told_to_wait(source)

    def told_to_wait(self, source: str) -> float:
        """The call's own note of a `Retry-After`, which holds even if the board loses it."""
        return max((f.until for f in self.progress.failures if f.choice.source == source), default=0)

    def _candidates(self, advised: Choice | None) -> Iterator[Choice]:
        primary, failures = self.spec.name, self.progress.failures
        if advised:
            yield advised
        if not self._tried(primary):
            learned = self._changes(self.health.learned())
            yield Choice("retry" if failures else "first", primary, learned, "learned" if learned else "rule")
            if self._is_keyed(primary):
                return
        if self.progress.repairs_left == 1:
            yield _CACHE
        if self._doubts_lesson():
            yield Choice("parameters", primary)
        tunings, backups = self._tunings(), [Choice("backup", name) for name in self._backups()]
        # Other parameters seldom cure an outage.
        outage = any(failure.blame == "service" for failure in failures[-1:])
        yield from (*backups, *tunings) if outage else (*tunings, *backups)
        yield _CACHE
        yield from self._tunings(sparingly=False)
        if self.can_wait:
            latest = {failure.choice.source: failure for failure in failures}
            wait = self.board.retry_seconds * 2 ** (BUDGET - self.progress.repairs_left)
            for failure in latest.values():
                if failure.blame == "service":
                    again = failure.choice
                    yield Choice("retry", again.source, again.parameters, not_before=failures[-1].at + wait)

    def _doubts_lesson(self) -> bool:
        """A learned value that was withdrawn looks like an unknown parcel, or like an endless outage."""
        failures = self.progress.failures
        if len(failures) != 1 or failures[0].choice.by != "learned":
            return False
        is_probe = self.health.state(self.spec.name).opened_at is not None
        return failures[0].blame == "caller" or (failures[0].blame == "service" and is_probe)

    def _tried(self, source: str) -> list[Choice]:
        return [
            f.choice for f in self.progress.failures if f.choice.source == source and f.blame != "throttled"
        ]

    def _backups(self) -> list[str]:
        untried = [name for name in list(self.spec.sources)[1:] if not self._tried(name)]
        last = next((n for n, name in enumerate(untried) if self._is_keyed(name)), len(untried))
        return untried[: last + 1]

    def _is_keyed(self, source: str) -> bool:
        """An effect with a business key is never skipped, as another run may have applied it."""
        effect = self.spec.sources[source].effect
        return bool(effect and effect.keyed)

    def _changes(self, parameters: dict[str, Any]) -> dict[str, Any]:
        def given(name: str, value: Any) -> bool:
            return name in self.asked and self.spec.declared({name: self.asked[name]}) == {name: value}

        return {name: value for name, value in parameters.items() if not given(name, value)}

    def _tunings(self, *, sparingly: bool = True) -> list[Choice]:
        """The declared values that are left, one change at a time. `sparingly` spares the fallbacks."""
        primary, tried = self.spec.name, self._tried(self.spec.name)
        if not tried or any(
            f.blame == "caller" and f.choice.source == primary for f in self.progress.failures
        ):
            return []
        saved = sum(map(self.is_free, self._backups())) + bool(self.spec.cache_seconds)
        if sparingly and len(tried) > 1 and self.progress.repairs_left <= saved:
            return []
        changes = [
            self._changes({**tried[0].parameters, name: value})
            for name, values in self.spec.tunable.items()
            for value in values.values()
        ]
        changes.sort(key=lambda change: self.spec.misses[label(change)])
        choices = [Choice("parameters", primary, change) for change in (*changes, {})]
        if learned := self._changes(self.health.learned()):
            choices.insert(0, Choice("parameters", primary, learned, "learned"))
        return [choice for choice in choices if not any(_same(choice, old) for old in tried)]

    def _worth_asking(self) -> bool:
        failures = self.progress.failures
        if self.spec.critic is None or self.progress.critic_failed or not failures:
            return False
        if failures[-1].blame in ("throttled", "caller"):
            return False
        tunings = self._tunings()
        if tunings and tunings[0].by == "learned":
            return False
        return bool(tunings or any(map(self.is_free, self._backups())) or self.spec.cache_seconds)

    async def _advice(self, bridge: Bridge) -> Choice | None:
        last = self.progress.failures[-1]
        # The same failure of another parcel has the same key, so one kind of drift is paid for once.
        problem = last.problems[0]
        failure = problem.kind, problem.field.partition(".")[0], self.progress.repairs_left
        key = f"{ADVICE}{self.spec.primary.key}/{digest(failure)}"
        advice, paid = await critic.consult(self.spec.critic, self.board, bridge, key, self._case, self._vet)
        if paid:
            telemetry.count("agent_critic_interventions_total", tool=self.spec.name, strategy=advice.strategy)
        await bridge.blocking(self.health.refresh)
        match self._vet(advice):  # again, as another deployment may have stored it
            case critic.Advice(strategy="A") if self._tunings():
                return Choice("parameters", self.spec.name, advice.parameters, "critic", advice.reason)
            case critic.Advice(strategy="B"):
                return Choice("backup", advice.tool, by="critic", reason=advice.reason)
            case critic.Advice(strategy="C"):
                return replace(_CACHE, by="critic", reason=advice.reason)
        self.progress.critic_failed = True
        return None

    def _vet(self, advice: critic.Advice) -> critic.Advice | None:
        """The advice if it picks something declared and untried, holding nothing but declared values."""
        visible = privacy.shown(self.asked)
        changed = self.spec.declared(
            {
                name: value
                for name, value in advice.parameters.items()
                if name not in visible or visible[name] != value  # models repeat the other arguments
            }
        )
        if changed is None:
            return None
        if advice.strategy == "A" and advice.tool in ("", self.spec.name):
            choice = Choice("parameters", self.spec.name, self._changes(changed))
            if not any(_same(choice, old) for old in self._tried(self.spec.name)):
                return replace(advice, parameters=choice.parameters)
        elif (advice.strategy == "B" and advice.tool in self._backups()) or (
            advice.strategy == "C" and self.spec.cache_seconds
        ):
            return replace(advice, parameters={}, tool=advice.tool if advice.strategy == "B" else "")
        return None

    def _case(self) -> dict[str, Any]:
        tunable = {name: list(values.values()) for name, values in self.spec.tunable.items()}
        return {
            "intent": {
                "tool": self.spec.name,
                "purpose": self.spec.intent[:1000],
                "arguments": privacy.shown(self.asked),
                "expected": self.spec.schema_name,
            },
            "failed_calls": [
                {key: record[key] for key in ("tool", "parameters", "errors")}
                for record in (failure.record() for failure in self.progress.failures)
            ],
            "tunable": tunable if self._tunings() else {},
            "backups": self._backups(),
            "cache": bool(self.spec.cache_seconds),
            "health": self.health.phases(),
        }


def _same(one: Choice, other: Choice) -> bool:
    return one.source == other.source and label(one.parameters) == label(other.parameters)
