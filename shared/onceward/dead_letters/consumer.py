"""The consumer of the dead-letter topic, and the only code that sends alerts."""

import json
import math
from collections.abc import Mapping
from functools import cached_property

import msgspec

from onceward.alerts import destinations
from onceward.alerts.delivery import Courier
from onceward.dead_letters import sinks
from onceward.dead_letters.attributes import DIGEST, TICK, TYPE
from onceward.dead_letters.incidents import Escalation
from onceward.dead_letters.intake import GIVEN_UP, Intake, RunEvent
from onceward.dead_letters.records import Letter
from onceward.runs.outbox import DEAD_LETTER, DEAD_LETTER_CLOSED, RUN_WAITING
from onceward.runs.views import Prepare
from onceward.settings import Settings
from onceward.storage.layout import deliveries_lane, incident_part, letter_part
from onceward.storage.ports import Backend, Unavailable


class Consumer:
    def __init__(self, backend: Backend, prepare: Prepare, settings: Settings) -> None:
        self.backend, self.settings = backend, settings.dead_letters
        self._channels = destinations.configured(self.settings)
        self._escalation = Escalation(backend, self.settings, self._channels)
        self._intake = Intake(self._escalation, prepare)

    def consume(self, data: bytes, attributes: Mapping[str, str], message_id: str = "") -> None:
        """Record a message and send what it calls for. It raises only if the message should come again."""
        kind = _type_of(attributes)
        if kind in (TICK, DIGEST):
            if kind == DIGEST:
                self._escalation.digest(asked=True)
            return self.tend()
        parts, letter = self.record(data, attributes, message_id)
        if letter:
            self._escalation.review(letter.incident)
            parts += [letter_part(letter.id), incident_part(letter.incident)]
        return self._courier.send_for(parts)

    def record(
        self, data: bytes, attributes: Mapping[str, str], message_id: str = ""
    ) -> tuple[list[str], Letter | None]:
        """Touches only the store. Returns the new dead letter, if any, and other parts with deliveries."""
        kind = _type_of(attributes)
        reason = attributes.get("onceward_reason", "it is not an event of Onceward's")
        if event := _event(data) if kind else None:
            if kind == DEAD_LETTER and event.failure:
                return [], self._intake.died(event, event.failure)
            if kind == DEAD_LETTER_CLOSED:
                self._intake.closed(event.id, event.how, event.at)
                return [letter_part(event.id)], None
            if kind == RUN_WAITING:
                wanted = [name for name in self.settings.approval_channels if name in self._channels]
                return [self._intake.waiting(event, wanted)] if wanted else [], None
        return [], self._intake.undeliverable(data, attributes, message_id, reason)

    def tend(self, *, digest: bool = False) -> None:
        """Escalate, raise again and resolve, then send all that is due."""
        self._escalation.review_all()
        if digest:
            self._escalation.digest(asked=False)
        self._courier.send_due()

    def seconds_to_next_try(self) -> float:
        lanes = [deliveries_lane(channel) for channel in self._courier.senders]
        owed = self.backend.store.scan(lanes, limit=1)
        return owed[0].rank / 1e6 - self.backend.clock.now() if owed else math.inf

    @cached_property
    def _courier(self) -> Courier:
        return Courier(
            self.backend, self._channels | sinks.senders(self.backend.store, self.backend.services)
        )


def _type_of(attributes: Mapping[str, str]) -> str | None:
    """A forwarded message keeps its publisher's attributes, so it could pose as an event."""
    forwarded = any(name == "onceward_reason" or name.startswith(GIVEN_UP) for name in attributes)
    return None if forwarded else attributes.get(TYPE)


def _event(data: bytes) -> RunEvent | None:
    try:
        # Unlike msgspec, `json` takes the half of a surrogate pair that an error may hold.
        fields = json.loads(data)
        if isinstance(fields, dict) and isinstance(fields.get("version"), int) and fields["version"] > 1:
            raise Unavailable("an event is from a newer Onceward: upgrade the dead-letter function")
        return msgspec.convert(fields, RunEvent)
    except (ValueError, RecursionError, msgspec.ValidationError):
        return None
