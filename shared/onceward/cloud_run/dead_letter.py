"""The dead-letter function.

A message is acknowledged once it is in the store. A channel that is down is no reason to refuse it, as
that would slow the whole subscription: the sweep has the delivery tried again.
"""

from flask import Request

from onceward.app import App
from onceward.cloud_run.replies import Reply, http_function, not_a_post, reply
from onceward.dead_letters.consumer import Consumer
from onceward.errors import Refused
from onceward.runs.start_message import read_delivery
from onceward.storage.ports import Unavailable, Wake
from onceward.util.per_process import PerProcess


def handle(consumer: Consumer, request: Request) -> Reply:
    if answer := not_a_post(request):
        return answer
    try:
        message = read_delivery(request.headers, request.get_data())  # type: ignore[arg-type]
    except Refused as error:
        return reply(400, str(error))
    if isinstance(message, Wake):
        return reply(400, "this function takes Pub/Sub messages, not tasks")
    try:
        consumer.consume(message.data, message.attributes or {}, message.message_id)
    except Unavailable as error:
        return reply(503, str(error))
    return reply(204)


def _build() -> Consumer:
    app = App()
    return Consumer(app.backend, app.prepare, app.settings)


_consumer = PerProcess(_build)


@http_function
def dead_letter(request: Request) -> Reply:
    return handle(_consumer(), request)
