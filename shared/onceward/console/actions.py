"""What the forms do. Each passes on who asked and why, and decides nothing itself."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, cast

from flask import (
    Blueprint,
    Response,
    copy_current_request_context,
    g,
    redirect,
    render_template,
    request,
    url_for,
)
from flask.typing import ResponseReturnValue

from onceward.console.formatting import moment
from onceward.console.pages import app, whole_number
from onceward.dead_letters.views import DeadLetter, IncidentResult
from onceward.errors import OncewardError, Refused
from onceward.heal import admin
from onceward.runs.settling import Verdict
from onceward.runs.views import Run
from onceward.storage.ports import Unavailable
from onceward.util.typed_json import strict_json

_PROGRESS_SECONDS = 0.5

routes = Blueprint("actions", __name__)
_log = logging.getLogger("onceward")


def _signature() -> dict[str, Any]:
    return {"by": g.who, "why": request.form.get("why", "").strip()}


def _text() -> str:
    """A browser sends each line break of a text area as CR LF, whatever was typed."""
    return request.form.get("text", "").replace("\r\n", "\n")


def _json(text: str, what: str) -> Any:
    try:
        return strict_json.decode(text)
    except (ValueError, RecursionError) as error:
        raise Refused(f"{what} is not JSON: {error}") from None


def _number(name: str) -> float:
    try:
        return float(strict_json.decode(request.form.get(name, "")))
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise Refused(f"{name} must be a number") from None


def _go(page: str, did: str, **values: Any) -> ResponseReturnValue:
    return redirect(url_for(f"pages.{page}", did=did, **values), 303)


def _command(did: str, command: Callable[..., Run], **options: Any) -> ResponseReturnValue:
    """It acts on the run that the form was made for, and on no later one."""
    run = command(request.args.get("thread", ""), run_id=request.args["id"], **options, **_signature())
    if request.args.get("back") == "approvals":
        return _go("approvals", did, thread=run.thread_id)
    return _go("run", did, thread=run.thread_id, n=run.number)


@routes.post("/run/answer")
def answer() -> ResponseReturnValue:
    form = request.form
    if "choice" in form:
        value = _json(form["choice"], "the answer")
    elif form.get("as") not in ("text", "json"):
        raise Refused("say whether the answer is text or JSON")
    elif not _text():
        raise Refused('the answer is empty: to send no text on purpose, send "" as JSON')
    else:
        value = _text() if form["as"] == "text" else _json(_text(), "the answer")
    return _command("answered", app().resume, answers={request.args["question"]: value})


@routes.post("/run/continue")
def go_on() -> ResponseReturnValue:
    return _command("continued", app().resume, breakpoint=request.args["breakpoint"])


@routes.post("/run/cancel")
def cancel() -> ResponseReturnValue:
    return _command("cancelled", app().cancel)


def _done(did: str, letter: DeadLetter) -> ResponseReturnValue:
    if request.args.get("back") == "run":
        return _go("run", did, thread=letter.thread_id, id=letter.run_id)
    return _go("letter", did, letter_id=letter.id)


@routes.post("/dead-letters/<letter_id>/retry")
def retry(letter_id: str) -> ResponseReturnValue:
    correction: dict[str, Any] = {}
    if request.form.get("correct") == "state":
        values = _json(_text(), "the corrected state")
        correction = {"values": values, "as_node": request.form.get("as_node") or None}
    elif request.form.get("correct") == "message":
        correction = {"message": _text()}
    return _done("retried", app().dead_letters.retry(letter_id, **correction, **_signature()))


@routes.post("/dead-letters/<letter_id>/skip")
def skip(letter_id: str) -> ResponseReturnValue:
    """The first press only shows what would run next."""
    what: dict[str, Any] = {
        "values": _json(_text(), "the node's result") if _text().strip() else None,
        "goto": [each.strip() for each in request.form.get("goto", "").split(",") if each.strip()] or None,
    }
    if "confirmed" not in request.form:
        after = app().dead_letters.after_skip(letter_id, **what)
        return render_template("skip.html", letter_id=letter_id, after=after, text=_text())
    return _done("retried", app().dead_letters.skip(letter_id, **what, **_signature()))


def _verdict() -> dict[str, Any]:
    verdict = cast(Verdict, request.form.get("verdict"))
    result = _json(_text(), "the result") if verdict == "applied" else None
    return {"verdict": verdict, "result": result, "effect_id": request.args.get("effect")}


@routes.post("/dead-letters/<letter_id>/settle")
def settle(letter_id: str) -> ResponseReturnValue:
    return _done("settled", app().dead_letters.settle(letter_id, **_verdict(), **_signature()))


@routes.post("/run/overrule")
def overrule() -> ResponseReturnValue:
    effects = app().effects(request.args.get("thread", ""), request.args["id"])
    if (request.args.get("effect"), whole_number("sends") or 0) not in [(it.id, it.sends) for it in effects]:
        raise Refused("the effect has been sent again since it was shown")
    return _command("settled", app().settle, **_verdict(), overrule=True)


@routes.post("/dead-letters/<letter_id>/roll-back")
def roll_back(letter_id: str) -> ResponseReturnValue:
    return _done("rolled_back", app().dead_letters.roll_back(letter_id, **_signature()))


@routes.post("/dead-letters/<letter_id>/dismiss")
def dismiss(letter_id: str) -> ResponseReturnValue:
    return _done("dismissed", app().dead_letters.dismiss(letter_id, **_signature()))


@routes.post("/incidents/<incident_id>/retry")
def retry_incident(incident_id: str) -> ResponseReturnValue:
    return _for_all(incident_id, "retried", app().dead_letters.retry_incident, rate=_number("rate"))


@routes.post("/incidents/<incident_id>/dismiss")
def dismiss_incident(incident_id: str) -> ResponseReturnValue:
    return _for_all(incident_id, "dismissed", app().dead_letters.dismiss_incident)


def _for_all(incident_id: str, did: str, operate: Callable[..., IncidentResult], **options: Any) -> Response:
    """Thousands take a while, so the page arrives in pieces. The work goes on if its reader leaves."""
    incident = app().dead_letters.incident(incident_id)
    if not 0 < (seen := _number("seen")) < 1e11:
        raise Refused("seen must be a time")
    options |= {"before": moment(seen), **_signature()}
    ended: Future[IncidentResult] = Future()
    count = 0

    def tick(_: DeadLetter) -> None:
        nonlocal count
        count += 1

    def work() -> None:
        try:
            ended.set_result(operate(incident_id, progress=tick, **options))
        except Exception as error:
            if not isinstance(error, OncewardError | Unavailable):
                _log.exception("incident %s was not %s to its end", incident.id, did)
            ended.set_exception(error)

    # Not `stream_template`: it leaves its context in place, which breaks the Functions Framework's own.
    head, tail = render_template("progress.html", incident=incident).split("<!-- pieces -->")
    outcome: Callable[[], str] = copy_current_request_context(
        lambda: render_template("outcome.html", incident=incident, did=did, ended=ended)
    )

    def pieces() -> Iterator[str]:
        yield head
        while not ended.done():
            bar = f'<progress value="{count}" max="{incident.open}"></progress>'
            yield f"<p>{bar} {count:,} of {incident.open:,} {did}. Keep this page open.</p>"
            wait([ended], _PROGRESS_SECONDS)
        yield outcome() + tail

    threading.Thread(target=work, name="onceward-incident", daemon=True).start()
    if wait([ended], _PROGRESS_SECONDS).done and not count:
        ended.result()  # a refusal gets its own page and status
    return Response(pieces())


@routes.post("/healing/<any(open, reset, forget):verb>")
def heal(verb: str) -> ResponseReturnValue:
    tool, backend = request.values.get("tool", "").strip(), app().backend
    if not tool or not tool.isprintable():
        raise Refused("name the source")
    if verb == "open":
        admin.open_breaker(tool, _number("seconds") if request.form.get("seconds") else None, backend)
    elif verb == "reset":
        admin.reset_breaker(tool, backend)
    else:
        admin.clear_learned(tool, backend)
    _log.info("console: %s %r, by %s", verb, tool, g.who)
    return _go("healing", verb)
