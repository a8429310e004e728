"""Puts the console together, behind the guards that every request passes."""

import hmac
from collections.abc import Callable

from flask import Flask, Request, Response, abort, g, render_template, request
from werkzeug.exceptions import HTTPException
from werkzeug.routing import PathConverter

from onceward.app import App
from onceward.console import actions, formatting, pages
from onceward.errors import NotFound, OncewardError, Refused
from onceward.storage.ports import Unavailable
from onceward.util.redaction import redact

MAX_FORM_BYTES = 4 * 2**20

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; "
    "frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class _Rest(PathConverter):
    regex = ".+"  # a thread's id may start with a slash
    part_isolating = False


def _problem(error: Exception) -> tuple[str, int]:
    if isinstance(error, HTTPException):
        status, title, message = error.code or 500, error.name, error.description
        if status == 413:
            message = f"A form can hold {MAX_FORM_BYTES >> 20} MiB. Nothing changed."
    elif isinstance(error, Unavailable):
        status, title, message = 503, "A service did not answer", f"{error}. It is safe to try again."
    elif isinstance(error, NotFound):
        status, title, message = 404, "Not found", str(error)
    else:
        status, title = (400, "Refused") if isinstance(error, Refused) else (500, "Something is wrong")
        message = str(error)
    return render_template(
        "problem.html", title=title, message=redact(message or ""), typed=g.get("typed")
    ), status


def create(app: App, identify: Callable[[Request], str]) -> Flask:
    """`identify` names the person behind a request, or aborts it. Operations are recorded under that name."""
    site = Flask(__name__, static_url_path="/assets")  # the Functions Framework keeps /static
    site.config.update(MAX_CONTENT_LENGTH=MAX_FORM_BYTES, MAX_FORM_MEMORY_SIZE=MAX_FORM_BYTES)
    site.url_map.converters["rest"] = _Rest
    site.url_map.merge_slashes = False
    formatting.install(site, app.backend.clock)

    @site.before_request
    def guard() -> None:
        g.who, g.app = identify(request), app
        if request.endpoint == "static":  # the page that says that the store is down needs its style
            return
        g.csrf = hmac.new(app.signing_key, g.who.encode(), "sha256").hexdigest()
        if request.method not in ("GET", "HEAD"):
            elsewhere = request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin"
            if elsewhere or not hmac.compare_digest(request.form.get("csrf", "").encode(), g.csrf.encode()):
                abort(403, "This form did not come from the console. Reload its page and try again.")
            g.typed = request.form.get("text")

    @site.after_request
    def protect(response: Response) -> Response:
        response.headers.update(_HEADERS)
        if request.endpoint != "static":
            response.headers["Cache-Control"] = "no-store"
        return response

    for kind in (HTTPException, OncewardError, Unavailable):
        site.register_error_handler(kind, _problem)
    site.register_blueprint(pages.routes)
    site.register_blueprint(actions.routes)
    return site
