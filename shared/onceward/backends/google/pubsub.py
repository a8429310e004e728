"""A topic on Pub/Sub."""

import os
from collections.abc import Mapping
from typing import Any

from onceward.backends.google.grpc import calling, client_on, open_channel
from onceward.util.per_process import PerProcess

_HOST = "pubsub.googleapis.com"
_SECONDS = 20


def publisher_client(emulator: str | None) -> Any:
    """The plain client: the batching one publishes in the background, where Cloud Run gives no CPU."""
    from google.pubsub_v1 import PublisherClient

    return client_on(open_channel(_HOST, emulator), PublisherClient)


def subscriber_client(emulator: str | None) -> Any:
    from google.pubsub_v1 import SubscriberClient

    return client_on(open_channel(_HOST, emulator), SubscriberClient)


class PubSubTopic:
    def __init__(self, name: str, *, emulator: str | None = None) -> None:
        self.name = name
        emulator = emulator or os.environ.get("PUBSUB_EMULATOR_HOST")
        self._client = PerProcess(lambda: publisher_client(emulator))

    def publish(self, data: bytes, attributes: Mapping[str, str]) -> None:
        message = {"data": data, "attributes": dict(attributes)}
        with calling(self.name):
            self._client().publish(topic=self.name, messages=[message], retry=None, timeout=_SECONDS)
