"""Gathers what a run's page shows."""

from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from typing import Any

from onceward.app import App
from onceward.console import graph_layout, interrupts, state_diff, timeline
from onceward.console.formatting import Unread
from onceward.dead_letters.views import DeadLetterDetail
from onceward.effects.model import read_effects
from onceward.errors import NotFound, OncewardError
from onceward.runs import views
from onceward.runs.model import QUEUED, RunInput, RunRecord, input_key
from onceward.runs.thread import Thread
from onceward.storage.envelope import unpack
from onceward.storage.ports import KeyRange

EFFECTS_A_PAGE = 25
_DECODED_BYTES = 64_000
_CHANNELS = 100
_LETTERS = 5


def reading(app: App, graph: str | None) -> AbstractContextManager[None]:
    """Decode with the graph's classes. Without them, most of a page can still be shown."""
    with suppress(OncewardError):
        return views.reading(graph and app.prepare(graph))
    return views.reading(None)


@lru_cache(64)
def _drawn(graph: Any) -> graph_layout.Drawing | Unread:
    if len(graph.nodes) > graph_layout.MOST_NODES:
        return Unread(f"A graph of more than {graph_layout.MOST_NODES} nodes is not drawn.")
    try:
        shape = graph.get_graph()
    except Exception as error:  # it runs the user's reducers, on made-up values
        return Unread(f"LangGraph cannot draw this graph: {type(error).__name__}.")
    if len(shape.edges) > graph_layout.MOST_EDGES:
        return Unread(f"A graph of more than {graph_layout.MOST_EDGES} edges is not drawn.")
    links = [graph_layout.Link(edge.source, edge.target, edge.conditional) for edge in shape.edges]
    return graph_layout.lay_out(sorted(shape.nodes, key=lambda name: name != "__start__"), links)


def _drawing(app: App, name: str) -> graph_layout.Drawing | Unread:
    try:
        return _drawn(app.graphs[name])
    except OncewardError as error:
        return Unread(str(error))


def _letters(app: App, run: RunRecord) -> list[DeadLetterDetail]:
    """The latest last. One that is still on its way through the topic is missing."""
    found = []
    for number in range(max(run.dead_letters - _LETTERS, 0), run.dead_letters):
        with suppress(NotFound):
            found.append(app.dead_letters.show(f"{run.id}-{number + 1}"))
    return found


def gather(app: App, thread: Thread, run: RunRecord, until: int | None, skip: int) -> dict[str, Any]:
    """`skip` is how many of the latest effects are on other pages."""
    store = app.backend.store
    effects = [views.EffectView.of(record) for record in read_effects(store, thread.part, run.number)]
    letters = _letters(app, run)
    try:
        page = timeline.page(thread, run, until, effects, [it for each in letters for it in each.actions])
        archived = None
    except NotFound as error:
        page, archived = timeline.Page(), str(error)
    state = list(state_diff.channels(page.snapshot).items())
    start = [
        unpack(row.value, RunInput) for row in store.read([KeyRange(thread.part, input_key(run.number))])
    ]
    steps = [event.it for event in page.events if event.kind == "step"]
    ran = {node for step in steps for node in step.header.ran}
    end = max(len(effects) - skip, 0)
    return {
        "thread": thread,
        "record": run,
        "run": views.view(thread, run, app.prepare),
        "input": state_diff.read(start[0].input, "the input", _DECODED_BYTES)
        if start
        else Unread("not kept"),
        "failure": views.failure_of(run),
        "letter": next((each for each in letters if each.status == "open"), None),
        "letters": letters,
        "asked": [interrupts.asked(question) for question in run.questions[:20]],
        "paused": run.status == "waiting" and not run.questions,
        "due": thread.head.due() if run.status == "running" else None,
        "cancellable": run.status in ("running", "waiting", QUEUED),
        "effect_count": len(effects),
        "effects": effects[max(end - EFFECTS_A_PAGE, 0) : end],
        "skip": skip,
        "more_effects": skip + EFFECTS_A_PAGE if end > EFFECTS_A_PAGE else None,
        "page": page,
        "archived": archived,
        "state": [(name, state_diff.read(data, name, _DECODED_BYTES)) for name, data in state[:_CHANNELS]],
        "more_state": len(state[_CHANNELS:]),
        "drawing": _drawing(app, run.graph),
        "ran": ran | ({"__start__"} if steps else set()) | ({"__end__"} if run.status == "done" else set()),
    }
