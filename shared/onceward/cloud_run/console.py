"""The console function. It trusts no network: each request must carry an identity that IAP signed."""

from flask import Flask, Request, Response

from onceward.app import App
from onceward.backends.google.iap import HEADER, Verifier
from onceward.cloud_run.replies import Reply, http_function, reply
from onceward.console.web import create
from onceward.errors import Refused
from onceward.settings import Settings
from onceward.util.per_process import PerProcess

_WHO = "onceward.who"  # no header can set this key of the WSGI environment


def _make_verifier() -> Verifier:
    audience = (Settings.load().console_audience or "").strip()
    if not audience:
        raise Refused("the console is off, as ONCEWARD_CONSOLE_AUDIENCE is not set")
    return Verifier(audience)


def _make_site() -> Flask:
    return create(App(), lambda request: request.environ[_WHO])


_verifier, _site = PerProcess(_make_verifier), PerProcess(_make_site)


@http_function
def console(request: Request) -> Response | Reply:
    try:
        who = _verifier().identity(request.headers.get(HEADER))
    except Refused as error:
        return reply(403, str(error))
    return Response.from_app(_site(), {**request.environ, _WHO: who})  # type: ignore[return-value]
