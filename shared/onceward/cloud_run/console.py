"""The console function. It trusts no network: each request must carry an identity that IAP signed."""

import logging

from flask import Flask, Request, Response

from onceward.app import App
from onceward.backends.google.iap import HEADER, Verifier
from onceward.console.web import create
from onceward.errors import OncewardError, Refused
from onceward.settings import Settings
from onceward.storage.ports import Unavailable
from onceward.telemetry.process import reporting
from onceward.util.per_process import PerProcess

_log = logging.getLogger("onceward")
_WHO = "onceward.who"  # no header can set this key of the WSGI environment


def _make_verifier() -> Verifier:
    audience = (Settings.load().console_audience or "").strip()
    if not audience:
        raise Refused("the console is off, as ONCEWARD_CONSOLE_AUDIENCE is not set")
    return Verifier(audience)


def _make_site() -> Flask:
    return create(App(), lambda request: request.environ[_WHO])


_verifier, _site = PerProcess(_make_verifier), PerProcess(_make_site)


def _refuse(status: int, error: Exception) -> Response:
    _log.warning("answered %d: %s", status, error)
    return Response(str(error), status, {"X-Content-Type-Options": "nosniff"}, mimetype="text/plain")


def console(request: Request) -> Response:
    with reporting("console"):
        try:
            who = _verifier().identity(request.headers.get(HEADER))
        except Refused as error:
            return _refuse(403, error)
        except Unavailable as error:
            return _refuse(503, error)
        try:
            site = _site()
        except OncewardError as error:
            return _refuse(500, error)
        return Response.from_app(site, {**request.environ, _WHO: who})  # type: ignore[return-value]
