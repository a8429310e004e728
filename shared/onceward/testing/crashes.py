"""Runs a graph again and again, killing its worker at each boundary in turn."""

import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

from onceward.app import App
from onceward.effects.call import sender
from onceward.effects.model import EffectRecord
from onceward.effects.position import InDoubt
from onceward.effects.spec import EffectSpec
from onceward.runs.views import Run, failure_of
from onceward.settings import Settings
from onceward.storage.ports import Backend, Mutation
from onceward.testing.parts import Killed, MemoryStore, SkippingClock

if TYPE_CHECKING:
    from langgraph.types import Interrupt

_THREAD = "crash-test"
_MOST_INVOCATIONS = 10_000


@dataclass
class CrashReport:
    run: Run
    """The run that nothing disturbed."""
    boundaries: list[str] = field(default_factory=list)
    """Where a worker was killed."""
    needed_a_person: list[str] = field(default_factory=list)
    """The kills that left an effect in doubt. Expect them for effects with neither a key nor a look-up."""
    problems: list[str] = field(default_factory=list)


class CrashTestFailed(AssertionError):
    def __init__(self, report: CrashReport) -> None:
        super().__init__("\n".join(report.problems))
        self.report = report


def crash_test(
    graph: Any,
    input: Any,
    *,
    received: Callable[[], Iterable[Any]] | None = None,
    reset: Callable[[], object] | None = None,
    answer: "Callable[[Interrupt[Any]], Any] | None" = None,
    config: Mapping[str, Any] | None = None,
    context: Any = None,
) -> CrashReport:
    """Kill the run before and after each commit and each send. Raises `CrashTestFailed` if that does harm.

    The graph's calls are really made, once per kill, so point it at test doubles.

    Args:
        received: Returns the calls that the receivers have applied, oldest first. With it, side effects
            that are not wrapped are caught too, and so is a key that never reaches its receiver.
        reset: Makes the receivers forget all calls. It is called before each run.
        answer: Answers an interrupt. Without it, a run that waits for one has ended.
    """

    def trial(fatal: int) -> _Trial:
        if reset:
            reset()
        earlier = len(list(received())) if received else 0
        made = _Trial(graph, fatal, answer)
        made.play(input, config, context)
        made.received.update(map(repr, list(received())[earlier:]) if received else ())
        return made

    calm = trial(0)
    report = CrashReport(calm.run)
    if calm.run.status == "dead":
        report.problems.append(f"with no kill, the run is dead: {calm.run.error}")
        raise CrashTestFailed(report)
    for fatal in count(1):
        broken = trial(fatal)
        if broken.killed is None:
            break
        report.boundaries.append(broken.killed)
        report.needed_a_person += [broken.killed] * broken.settled
        report.problems += [f"killed {broken.killed}: {harm}" for harm in _harms(calm, broken)]
    if report.problems:
        raise CrashTestFailed(report)
    return report


def _harms(calm: "_Trial", broken: "_Trial") -> Iterator[str]:
    if broken.run.status != calm.run.status:
        yield f"the run ended {broken.run.status}, not {calm.run.status}: {broken.run.error}"
    for label, times in broken.repeats.items():
        yield f"{label} was sent {times + 1} times, with no key that its receiver still honours"
    repeated = {call: n for call, n in broken.received.items() if n > max(calm.received[call], 1)}
    for call, times in repeated.items():
        yield f"the receiver saw {call} {times} times"
    # Calls may hold keys or times, which differ from run to run. Their number does not.
    seen, expected = broken.received.total(), calm.received.total()
    if seen != expected and not repeated and broken.run.status == calm.run.status:
        yield f"the receiver saw {seen} calls, not {expected}: {', '.join(broken.received.elements())}"


class _Trial:
    """One run, whose worker dies at boundary number `fatal`. Another worker then finishes it."""

    run: Run

    def __init__(self, graph: Any, fatal: int, answer: Callable[[Any], Any] | None) -> None:
        self.killed: str | None = None
        self.settled = False
        self.repeats: Counter[str] = Counter()
        self.received: Counter[str] = Counter()
        self._fatal, self._answer = fatal, answer
        self._armed = self._dead = False
        self._passed = 0
        self._sent: dict[str, EffectRecord] = {}
        self._results: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._clock = SkippingClock()
        self._graphs, self._backend = {"graph": graph}, Backend(_Mortal(self), clock=self._clock)

    def boundary(self, name: str) -> None:
        with self._lock:
            self._passed += self._armed
            if self._armed and self._passed == self._fatal:
                self.killed, self._dead = f"{name} (boundary {self._fatal})", True
        if self._dead:
            raise Killed

    def play(self, input: Any, config: Mapping[str, Any] | None, context: Any) -> None:
        app = self._new_app()
        self.run = app.submit("graph", input, thread_id=_THREAD, config=config, context=context)
        for _ in range(_MOST_INVOCATIONS):
            if self.run.status == "running":
                self._clock.skip_to(app.thread(_THREAD).head.due() or 0)
                self._invoke(app)
                if self._dead:
                    app, self._dead = self._new_app(), False
            elif not self._help(app):
                return
            self.run = app.get(_THREAD)
        raise AssertionError(f"the run has not ended after {_MOST_INVOCATIONS} invocations")

    def _new_app(self) -> App:
        return App(self._graphs, settings=Settings.model_construct(), backend=self._backend)

    def _invoke(self, app: App) -> None:
        app.worker.keep_leases = lambda: None  # type: ignore[method-assign]  # no other worker is waiting
        token, self._armed = sender.set(self._send), True
        try:
            with suppress(Killed):
                app.step()
        except BaseExceptionGroup:
            if not self._dead:
                raise
        finally:
            sender.reset(token)
            self._armed = False

    def _help(self, app: App) -> bool:
        """Do what a person would, if anything."""
        run = self.run
        if run.status == "waiting" and not run.interrupts:
            app.resume(_THREAD, frame=run.frame)
        elif run.status == "waiting" and self._answer:
            app.resume(_THREAD, {question.id: self._answer(question) for question in run.interrupts})
        elif run.status == "dead" and self.killed and not self.settled and _in_doubt(app):
            for call in app.effects(_THREAD):
                if call.state in ("sending", "unknown"):
                    happened = call.id in self._sent
                    verdict: Any = "applied" if happened else "not_applied"
                    app.settle(_THREAD, verdict, effect_id=call.id, result=self._results.get(call.id))
            self.settled = True
            app.retry(_THREAD)
        else:
            return False
        return True

    async def _send(self, spec: EffectSpec, record: EffectRecord, send: Callable[[], Awaitable[Any]]) -> Any:
        label = spec.name.rpartition(".")[2]
        self.boundary(f"before sending {label}")
        result = self._results[record.id] = await send()
        first = self._sent.setdefault(record.id, record)
        if first is not record and not spec.key_holds(self._clock.now() - first.first_sent_at):
            self.repeats[label] += 1
        self.boundary(f"after sending {label}")
        return result


def _in_doubt(app: App) -> bool:
    failure = failure_of(app.thread(_THREAD).head.run)
    return failure is not None and failure["kind"] == InDoubt.kind


class _Mortal(MemoryStore):
    def __init__(self, trial: _Trial) -> None:
        super().__init__()
        self._trial = trial

    def commit(self, mutations: Sequence[Mutation]) -> None:
        self._trial.boundary("before a commit")
        super().commit(mutations)
        self._trial.boundary("after a commit")
