"""The dead-letter function.

A message is acknowledged once it is in the store. A channel that is down is no reason to refuse it, as
that would slow the whole subscription: the sweep has the delivery tried again.
"""

from flask import Request

from onceward.app import App
from onceward.cloud_run.replies import Reply, reply
from onceward.dead_letters.consumer import Consumer
from onceward.errors import OncewardError, Refused
from onceward.runs.start_message import read_delivery
from onceward.storage.ports import Unavailable, Wake
from onceward.telemetry.process import reporting
from onceward.util.per_process import PerProcess


def handle(consumer: Consumer, request: Request) -> Reply:
    if request.method != "POST":
        return reply(200, "ready") if request.method in ("GET", "HEAD") else reply(405, "use POST")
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


def dead_letter(request: Request) -> Reply:
    with reporting("dead_letter"):
        try:
            return handle(_consumer(), request)
        except OncewardError as error:
            return reply(500, str(error))
