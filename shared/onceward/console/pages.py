"""The pages. None of them changes anything."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from flask import Blueprint, Response, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from onceward.app import App
from onceward.console import activity, interrupts, run_page, runbooks, state_diff
from onceward.errors import NotFound, Refused
from onceward.heal import admin
from onceward.runs.details import RunDetail
from onceward.state.codec import to_redacted
from onceward.storage.ports import Unavailable
from onceward.util.redaction import hiding
from onceward.util.text import one_line

ROWS = 50
COUNTED = 10_000  # counts of runs stop here, as each one counted is a row read
_APPROVALS = 20
_CHANGES = 200

routes = Blueprint("pages", __name__)


def app() -> App:
    current: App = g.app
    return current


def whole_number(name: str) -> int | None:
    text = request.args.get(name)
    if text and not (text.isascii() and text.isdigit() and len(text) < 12):
        raise Refused(f"{name} must be a whole number")
    return int(text) if text else None


def _after() -> str | None:
    """Where the page before ended."""
    return request.args.get("after") or None


def _paged(found: Sequence[Any], size: int) -> dict[str, Any]:
    """`found` holds one more than a page, if there is another."""
    last = found[size - 1].position if len(found) > size else None
    given = {name: request.args[name] for name in ("status", "graph") if request.args.get(name)}
    here: dict[str, Any] = {**given, **(request.view_args or {})}
    endpoint = str(request.endpoint)
    return {
        "rows": found[:size],
        "further": last and url_for(endpoint, **here, after=last),
        "start": "after" in request.args and url_for(endpoint, **here),
    }


def _page(name: str, **facts: Any) -> str:
    badges = {
        "incidents": app().dead_letters.count_incidents(COUNTED),
        "approvals": app().queries.count("waiting", COUNTED),
    }
    return render_template(f"{name}.html", badges=badges, counted=COUNTED, **facts)


def _breakers() -> list[admin.Breaker] | None:
    try:
        return admin.list_breakers(app().backend)
    except Unavailable:  # Redis is advisory, and may be the very thing that is down
        return None


@routes.get("/")
def overview() -> str:
    return _page(
        "overview",
        running=app().queries.count("running", COUNTED),
        letters=app().dead_letters.count(),
        incidents=app().dead_letters.incidents(limit=10),
        breakers=_breakers(),
        plot=activity.plot(app().queries, app().backend.clock.now()),
        kinds=activity.KINDS,
    )


@routes.get("/runs")
def runs() -> str:
    status, graph, after = request.args.get("status") or None, request.args.get("graph") or None, _after()
    found = app().runs(status, graph, ROWS + 1, after)
    graphs = sorted({*app().graphs, *(run.graph for run in found), *([graph] if graph else [])})
    statuses, paged = app().queries.statuses, _paged(found, ROWS)
    return _page("runs", status=status, graph=graph, statuses=statuses, graphs=graphs, **paged)


@routes.get("/runs/<rest:thread_id>")
def linked_run(thread_id: str) -> ResponseReturnValue:
    """Where alerts link. Pages use the query, in which a browser leaves an id such as ".." alone."""
    return redirect(url_for(".run", thread=thread_id))


@routes.get("/find")
def find() -> ResponseReturnValue:
    typed, letters = request.args.get("id", ""), app().dead_letters
    pages: list[tuple[Callable[[str], object], str, str]] = [
        (app().threads.get, ".run", "thread"),
        (letters.incident, ".incident", "incident_id"),
        (letters.show, ".letter", "letter_id"),
    ]
    for name in dict.fromkeys([typed.strip(), typed]):
        for look_up, endpoint, parameter in pages:
            try:
                look_up(name)
            except NotFound:
                continue
            values: dict[str, Any] = {parameter: name}
            return redirect(url_for(endpoint, **values))
    raise NotFound(f"no thread, incident or dead letter has the id {one_line(typed)!r}")


def _run() -> RunDetail:
    """By its number or id, or else the one whose turn it is."""
    given = request.args
    return app().queries.detail(given.get("thread", ""), given.get("id"), number=whole_number("n"))


@routes.get("/run")
def run() -> str:
    shown = _run()
    with hiding(lambda: shown.secrets):
        facts = run_page.gather(app(), shown, whole_number("until"), whole_number("skip") or 0)
        return _page("run", runbook=facts["letter"] and runbooks.of(facts["letter"].kind), **facts)


@routes.get("/run/step")
def step() -> str:
    shown = _run()
    step = shown.step(whole_number("frame") or 0)
    with hiding(lambda: shown.secrets):
        found = state_diff.between(step.before, step.after, largest=math.inf, most=_CHANGES + 1, length=4000)
    return _page("step", run=shown, step=step, changes=found[:_CHANGES], more=len(found) > _CHANGES)


def _download(run: RunDetail, value: Any, name: str) -> Response:
    headers = {"Content-Disposition": f"attachment; filename={name}.json"}
    return Response(json.dumps(to_redacted(value, run.secrets)), headers=headers, mimetype="application/json")


@routes.get("/run/state.json")
def state() -> Response:
    shown = _run()
    values = shown.step(whole_number("frame") or 0).after
    return _download(shown, {name: value.read_or_explain() for name, value in values.items()}, "state")


@routes.get("/run/questions.json")
def whole_questions() -> Response:
    shown = _run()
    return _download(shown, {each.id: each.value for each in shown.interrupts}, "questions")


@routes.get("/approvals")
def approvals() -> str:
    paged = _paged(app().queries.waiting(_APPROVALS + 1, _after()), _APPROVALS)
    return _page("approvals", waiting=[(run, _first_questions(run)) for run in paged["rows"]], **paged)


def _first_questions(run: RunDetail) -> list[interrupts.ShownInterrupt]:
    with hiding(lambda: run.secrets):
        return [interrupts.asked(question) for question in run.pending[:3]]


@routes.get("/incidents")
def incidents() -> str:
    status = request.args.get("status") or "open"
    found = app().dead_letters.incidents(status, ROWS + 1, _after())
    return _page("incidents", status=status, **_paged(found, ROWS))


def _letters(incident_id: str | None) -> dict[str, Any]:
    status, after = request.args.get("status") or "open", _after()
    found = app().dead_letters.list(status, incident_id, ROWS + 1, after)
    return {"status": status, **_paged(found, ROWS)}


@routes.get("/incidents/<incident_id>")
def incident(incident_id: str) -> str:
    letters = app().dead_letters
    seen = app().backend.clock.now()  # before the count, so a form acts on no more than was shown
    found, listed = letters.incident(incident_id), _letters(incident_id)
    example = letters.show(listed["rows"][0].id) if listed["rows"] else None
    with hiding(lambda: example.secrets if example else ()):
        return _page(
            "incident",
            incident=found,
            seen=seen,
            closed=letters.count("closed", found.id),
            example=example,
            rate=letters.settings.retry_rate,
            runbook=runbooks.of(found.kind),
            **listed,
        )


@routes.get("/dead-letters")
def letters() -> str:
    return _page("letters", **_letters(None))


@routes.get("/dead-letters/<letter_id>")
def letter(letter_id: str) -> str:
    found = app().dead_letters.show(letter_id)
    with hiding(lambda: found.secrets):
        return _page("letter", letter=found, runbook=runbooks.of(found.kind))


@routes.get("/dead-letters/<letter_id>/message")
def message(letter_id: str) -> Response:
    if (data := app().dead_letters.show(letter_id).message) is None:
        raise NotFound(f"dead letter {letter_id} is a run and has no message")
    headers = {"Content-Disposition": "attachment; filename=message.bin"}
    return Response(data, headers=headers, mimetype="application/octet-stream")


@routes.get("/healing")
def healing() -> str:
    breakers = _breakers()
    learned = [] if breakers is None else admin.list_learned(app().backend)
    return _page("healing", breakers=breakers, learned=learned)


@routes.get("/runbooks")
def all_runbooks() -> str:
    return _page("runbooks", sections=runbooks.sections())
