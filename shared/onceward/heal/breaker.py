"""The circuit breaker: one pure function from a state and an event to the next state."""

from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from onceward.settings.healing import HealingSettings

PREFIX = "breaker/"

Phase = Literal["closed", "half_open", "open"]
GAUGE: dict[Phase, int] = {"closed": 0, "half_open": 1, "open": 2}


class BreakerState(Struct, frozen=True, omit_defaults=True):
    failures: tuple[str, ...] = ()
    """A token for each failure since the last success. The same token counts once."""
    opened_at: float | None = None
    probe_at: float = 0
    probing: bool = False
    held_until: float = 0
    """By `Retry-After`, or by an operator."""
    forced: bool = False

    def free_at(self) -> float:
        return max(self.held_until, self.probe_at)

    def is_forced(self, now: float) -> bool:
        return self.forced and now < self.held_until

    def phase(self, now: float) -> Phase:
        if now < self.held_until or (now < self.probe_at and not self.probing):
            return "open"
        return "closed" if self.opened_at is None else "half_open"


CLOSED = BreakerState()


class Asked(NamedTuple):
    """A caller wants to send. If the breaker has opened, it may only when this changes the state."""


class Succeeded(NamedTuple):
    sent_at: float


class Failed(NamedTuple):
    token: str


class Held(NamedTuple):
    """The source is to be left alone for a time: it said so itself, or an operator forces it."""

    seconds: float
    forced: bool = False


Event = Asked | Succeeded | Failed | Held


def transition(state: BreakerState, event: Event, now: float, settings: HealingSettings) -> BreakerState:
    held = now < state.held_until
    match event:
        case Asked() if state.opened_at is not None and now >= state.free_at():
            return replace(state, probe_at=now + settings.breaker_probe_seconds, probing=True)
        # A request that left before the breaker opened says nothing of the time since.
        case Succeeded(sent_at) if state.opened_at is None or sent_at >= state.opened_at:
            return BreakerState(held_until=state.held_until, forced=state.forced) if held else CLOSED
        case Failed(token) if state.opened_at is None and token not in state.failures:
            state = replace(state, failures=(*state.failures, token))
            if len(state.failures) >= settings.breaker_failures:
                return replace(state, opened_at=now, probe_at=now + settings.breaker_open_seconds)
        case Held(seconds, True):
            return replace(state, held_until=now + seconds, forced=True)
        case Held(seconds):
            return replace(
                state, held_until=max(state.held_until, now + seconds), forced=state.is_forced(now)
            )
    return state


def lifetime(state: BreakerState, now: float, settings: HealingSettings) -> float:
    return max(settings.breaker_idle_seconds, state.free_at() - now + settings.breaker_probe_seconds)
