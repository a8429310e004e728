"""The sweep as a function. A job is billed for at least a minute, and a request only while it lasts."""

from flask import Request

from onceward.app import App
from onceward.cloud_run.replies import Reply, reply
from onceward.errors import OncewardError
from onceward.storage.ports import Unavailable
from onceward.telemetry.process import reporting
from onceward.util.per_process import PerProcess

_app = PerProcess(App)


def sweep(request: Request) -> Reply:
    if request.method != "POST":
        return reply(200, "ready") if request.method in ("GET", "HEAD") else reply(405, "use POST")
    with reporting("sweep"):
        try:
            return reply(200, str(_app().sweep()))
        except Unavailable as error:
            return reply(503, str(error))
        except OncewardError as error:
            return reply(500, str(error))
