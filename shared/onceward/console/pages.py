"""The pages. None of them changes anything."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from flask import Blueprint, Response, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from onceward.app import App
from onceward.console import activity, interrupts, run_page, runbooks, state_diff, timeline
from onceward.dead_letters import records
from onceward.errors import NotFound, Refused
from onceward.heal import admin
from onceward.runs import views
from onceward.runs.model import HEAD, STATUSES, Head, RunRecord, run_lane, thread_of
from onceward.runs.thread import Thread
from onceward.state.codec import decode, to_json
from onceward.state.snapshot import header_of
from onceward.storage.envelope import unpack
from onceward.storage.ports import IndexEntry, KeyRange, Unavailable

T = TypeVar("T")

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


def _after() -> IndexEntry | None:
    """Where the page before ended."""
    if not (text := request.args.get("after")):
        return None
    try:
        rank, key, part = text.split(" ", 2)
        if abs(int(rank)) < 2**63 and "\0" not in text:
            return IndexEntry(int(rank), part, key)
    except ValueError:
        pass
    raise Refused("this link to a further page is damaged")


def _paged(found: Sequence[T], size: int, position: Callable[[T], IndexEntry]) -> dict[str, Any]:
    """`found` holds one more than a page, if there is another."""
    last = position(found[size - 1]) if len(found) > size else None
    given = {name: request.args[name] for name in ("status", "graph") if request.args.get(name)}
    here: dict[str, Any] = {**given, **(request.view_args or {})}
    endpoint = str(request.endpoint)
    return {
        "rows": found[:size],
        "further": last and url_for(endpoint, **here, after=f"{last.rank} {last.key} {last.part}"),
        "start": "after" in request.args and url_for(endpoint, **here),
    }


def _count(lane: str) -> int:
    return app().backend.store.count([lane], limit=COUNTED)


def _page(name: str, **facts: Any) -> str:
    badges = {"incidents": _count(records.ACTIVE), "approvals": _count(run_lane("waiting"))}
    return render_template(f"{name}.html", badges=badges, counted=COUNTED, **facts)


def _breakers() -> list[admin.Breaker] | None:
    try:
        return admin.list_breakers(app().backend)
    except Unavailable:  # Redis is advisory, and may be the very thing that is down
        return None


@routes.get("/")
def overview() -> str:
    backend = app().backend
    return _page(
        "overview",
        running=_count(run_lane("running")),
        letters=app().dead_letters.count(),
        incidents=app().dead_letters.incidents(limit=10),
        breakers=_breakers(),
        plot=activity.plot(backend.store, backend.clock.now()),
        kinds=activity.KINDS,
    )


@routes.get("/runs")
def runs() -> str:
    status, graph, after = request.args.get("status") or None, request.args.get("graph") or None, _after()
    found = views.summaries(app().backend.store, status, graph, ROWS + 1, after)
    graphs = sorted({*app().graphs, *(run.graph for run in found), *([graph] if graph else [])})
    paged = _paged(found, ROWS, lambda run: run.position)
    return _page("runs", status=status, graph=graph, statuses=STATUSES, graphs=graphs, **paged)


@routes.get("/runs/<rest:thread_id>")
def linked_run(thread_id: str) -> ResponseReturnValue:
    """Where alerts link. Pages use the query, in which a browser leaves an id such as ".." alone."""
    return redirect(url_for(".run", thread=thread_id))


@routes.get("/find")
def find() -> ResponseReturnValue:
    typed, letters = request.args.get("id", ""), app().dead_letters
    places: list[tuple[Callable[[str], object], str, str]] = [
        (app().thread, ".run", "thread"),
        (letters.incident, ".incident", "incident_id"),
        (letters.show, ".letter", "letter_id"),
    ]
    for name in dict.fromkeys([typed.strip(), typed]):
        for look_up, endpoint, parameter in places:
            try:
                look_up(name)
            except NotFound:
                continue
            values: dict[str, Any] = {parameter: name}
            return redirect(url_for(endpoint, **values))
    raise NotFound(f"no thread, incident or dead letter has the id {records.one_line(typed)!r}")


def _run() -> tuple[Thread, RunRecord]:
    """By its number, or else the one whose turn it is."""
    thread, number = app().thread(request.args.get("thread", "")), whole_number("n")
    if (run_id := request.args.get("id")) and not number:
        return thread, views.find(thread, run_id)
    if record := thread.run(number or thread.head.run.number):
        return thread, record
    raise NotFound(f"thread {thread.id!r} has no run {number}, or that run is archived")


@routes.get("/run")
def run() -> str:
    thread, record = _run()
    with run_page.reading(app(), record.graph):
        facts = run_page.gather(app(), thread, record, whole_number("until"), whole_number("skip") or 0)
        return _page("run", runbook=facts["letter"] and runbooks.of(facts["letter"].kind), **facts)


@routes.get("/run/step")
def step() -> str:
    thread, record = _run()
    before, after = timeline.around(thread, frame := whole_number("frame") or 0)
    with run_page.reading(app(), record.graph):
        found = state_diff.between(before, after, largest=math.inf, most=_CHANGES + 1, length=4000)
    facts = {"header": header_of(after), "changes": found[:_CHANGES], "more": len(found) > _CHANGES}
    return _page("step", thread=thread, record=record, frame=frame, **facts)


def _download(value: Any, name: str) -> Response:
    headers = {"Content-Disposition": f"attachment; filename={name}.json"}
    return Response(json.dumps(to_json(value)), headers=headers, mimetype="application/json")


@routes.get("/run/state.json")
def state() -> Response:
    thread, record = _run()
    values = state_diff.channels(timeline.around(thread, whole_number("frame") or 0)[1])
    with run_page.reading(app(), record.graph):
        return _download({name: decode(data, name=name) for name, data in values.items()}, "state")


@routes.get("/run/questions.json")
def whole_questions() -> Response:
    thread, record = _run()
    interrupts = views.view(thread, record, app().prepare).interrupts
    return _download({each.id: each.value for each in interrupts}, "questions")


@routes.get("/approvals")
def approvals() -> str:
    store = app().backend.store
    paged = _paged(
        store.scan([run_lane("waiting")], limit=_APPROVALS + 1, after=_after()), _APPROVALS, IndexEntry._make
    )
    heads = {
        row.part: row.value for row in store.read([KeyRange(entry.part, HEAD) for entry in paged["rows"]])
    }
    waiting = []
    for entry in paged["rows"]:
        if entry.part in heads and (record := unpack(heads[entry.part], Head).run).status == "waiting":
            with run_page.reading(app(), record.graph):
                asked = [interrupts.asked(question) for question in record.questions[:3]]
            waiting.append((thread_of(entry.part), record, json.loads(record.metadata), asked))
    return _page("approvals", waiting=waiting, **paged)


@routes.get("/incidents")
def incidents() -> str:
    status = request.args.get("status") or "open"
    found = app().dead_letters.incidents(status, ROWS + 1, _after())
    return _page("incidents", status=status, **_paged(found, ROWS, lambda each: each.position))


def _letters(incident_id: str | None) -> dict[str, Any]:
    status, after = request.args.get("status") or "open", _after()
    found = app().dead_letters.list(status, incident_id, ROWS + 1, after and (after.rank, after.part))
    return {"status": status, **_paged(found, ROWS, lambda each: IndexEntry(each.position, each.id, ""))}


@routes.get("/incidents/<incident_id>")
def incident(incident_id: str) -> str:
    letters = app().dead_letters
    seen = app().backend.clock.now()  # before the count, so a form acts on no more than was shown
    found, listed = letters.incident(incident_id), _letters(incident_id)
    with run_page.reading(app(), found.graph):
        return _page(
            "incident",
            incident=found,
            seen=seen,
            closed=letters.count("closed", found.id),
            example=letters.show(listed["rows"][0].id) if listed["rows"] else None,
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
    with run_page.reading(app(), found.graph):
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
