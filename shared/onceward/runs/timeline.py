"""A run's steps, a page at a time: only the frames that the page needs are read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from onceward.errors import NotFound
from onceward.runs import history
from onceward.runs.checkpoint_index import frames_of
from onceward.runs.model import RunRecord
from onceward.runs.thread import Thread
from onceward.runs.views import LazyGraph, StoredValue, values_in
from onceward.state.corrections import made_between
from onceward.state.frames import Snapshot
from onceward.state.snapshot import HEADER, Header, header_of

_FRAMES_A_PAGE = 30


@dataclass(frozen=True)
class StepView:
    frame: int
    checkpoint_id: str
    number: int
    """LangGraph's `step`."""
    source: str
    """LangGraph's: input, loop, update or fork."""
    nodes: list[str]
    at: datetime
    before: Mapping[str, StoredValue]
    after: Mapping[str, StoredValue]


@dataclass
class StepPage:
    steps: list[StepView] = field(default_factory=list)
    state: Mapping[str, StoredValue] = field(default_factory=dict)
    """The state at the page's end, which is `frame`."""
    frame: int = 0
    earlier: int | None = None
    """The last frame of the page before."""
    start: datetime | None = None
    """The page covers the time after `start` and up to `stop`. The first and the last page are open-ended."""
    stop: datetime | None = None


def page(thread: Thread, run: RunRecord, until: int | None, graph: LazyGraph) -> StepPage:
    """The run's steps up to frame `until`, or its latest ones."""
    latest = run.frames[1] if run.frames else 0
    found = StepPage(frame=latest if until is None else min(max(until, 1), latest))
    if not found.frame:
        return found
    last = _fill(found, thread, run, found.frame, graph)
    found.state, header = values_in(last, graph), header_of(last)
    if header and found.frame < latest:
        found.stop = datetime.fromisoformat(header.ts)
    # A subgraph stores its progress in frames of one checkpoint, which can fill any number of pages. The
    # index gives the frame at which that checkpoint began, as the one after its parent's last.
    if header and header.source == "loop" and header.parent and found.earlier and not found.steps:
        parent = frames_of(thread.backend.store, thread.part, header.parent)
        if parent and parent.last < found.earlier:
            _fill(found, thread, run, parent.last + 1, graph)
    return found


def _fill(found: StepPage, thread: Thread, run: RunRecord, last: int, graph: LazyGraph) -> Snapshot:
    """Give the page the steps among the frames that end at `last`. Returns the state there."""
    frames = history.frame_page(thread, last, _FRAMES_A_PAGE)
    before = frames.before.snapshot
    found.earlier = found.start = None
    if (header := header_of(before)) and header.run == run.number:
        found.earlier, found.start = frames.before.last, datetime.fromisoformat(header.ts)
    for log in frames.logs():
        header = header_of(log.snapshot)
        is_step = before.get(HEADER) != log.snapshot.get(HEADER) or made_between(before, log.snapshot)
        if header and header.run == run.number and is_step:
            found.steps.append(_step(log.last, header, before, log.snapshot, graph))
        before = log.snapshot
    return before


def step(thread: Thread, frame: int, graph: LazyGraph) -> StepView:
    before, after = history.around(thread, frame)
    if (header := header_of(after)) is None:
        raise NotFound(f"thread {thread.id!r} has no such step")
    return _step(frame, header, before, after, graph)


def _step(frame: int, header: Header, before: Snapshot, after: Snapshot, graph: LazyGraph) -> StepView:
    at, states = datetime.fromisoformat(header.ts), (values_in(before, graph), values_in(after, graph))
    if made := made_between(before, after):  # it changes a checkpoint, and makes none
        return StepView(
            frame, header.id, header.step, "update", [], datetime.fromtimestamp(made.at, UTC), *states
        )
    return StepView(frame, header.id, header.step, header.source, header.ran, at, *states)
