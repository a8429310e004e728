"""The sweep as a function. A job is billed for at least a minute, and a request only while it lasts."""

from flask import Request

from onceward.app import App
from onceward.cloud_run.replies import Reply, http_function, not_a_post, reply
from onceward.util.per_process import PerProcess

_app = PerProcess(App)


@http_function
def sweep(request: Request) -> Reply:
    return not_a_post(request) or reply(200, str(_app().sweep()))
