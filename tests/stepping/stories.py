"""Plays a case to its end and tells its story: each pause, and how each turn ended."""

import asyncio
import copy

from langchain_core.messages import BaseMessage
from langgraph.callbacks import GraphCallbackHandler
from langgraph.types import Command

from tests.stepping.cases import CASES
from tests.stepping.nested_cases import NESTED

ALL_CASES = CASES | NESTED
THREAD = "t"


def typed(value):
    """Comparable by type as well as value. Message ids, task ids and file times differ from run to run."""
    if isinstance(value, BaseMessage):
        return type(value), typed({**value.__dict__, "id": bool(value.id)})
    if isinstance(value, dict):
        times = ("created_at", "modified_at", "checkpoint_ns")
        return type(value), {key: typed(item) for key, item in value.items() if key not in times}
    if isinstance(value, list | tuple):
        return type(value), [typed(item) for item in value]
    return type(value), value


def pause(values, interrupts):
    return "pause", typed(values), sorted(repr(each.value) for each in interrupts)


def without_paused_values(story):
    return [(each[0], each[2]) if each[0] == "pause" else each for each in story]


def turns_done(story):
    return sum(each[0] == "done" for each in story)


class _Pauses(GraphCallbackHandler):
    at_breakpoint = False

    def on_interrupt(self, event):
        self.at_breakpoint |= not event.interrupts


def by_invoke(case, graph, story, *, killed=False, run=asyncio.run, **options):
    """Adds to `story`. If `killed`, the graph's checkpointer holds the turn that the story stops in."""
    config = {**case.config, "configurable": {**case.config.get("configurable", {}), "thread_id": THREAD}}
    config["callbacks"] = [pauses := _Pauses()]
    messages = copy.deepcopy(case.inputs[turns_done(story) :])
    for message in [None, *messages[1:]] if killed else messages:
        while True:
            assert len(story) < 200
            try:
                if case.is_async:
                    values = run(graph.ainvoke(message, config, context=case.context, **options))
                else:
                    values = graph.invoke(message, config, context=case.context, **options)
            except Exception as error:
                story.append(("error", type(error).__name__))
                return story
            interrupts = values.pop("__interrupt__", ()) if isinstance(values, dict) else ()
            if not interrupts and not pauses.at_breakpoint:
                story.append(("done", typed(values)))
                break
            pauses.at_breakpoint = False
            story.append(pause(values, interrupts))
            answers = {each.id: case.answer(each.value) for each in interrupts}
            message = Command(resume=answers) if answers else None
    return story


def by_onceward(case, process, thread, story, *, step=lambda app: app.step(), rescue=lambda app: False):
    """Adds to `story`. `process()` gives the app for each call, and `rescue(app)` may revive a dead run."""
    for turn in range(turns_done(story), len(case.inputs)):
        given = {"request_id": f"{thread} {turn}", "config": case.config, "context": case.context}
        run = process().submit("g", case.inputs[turn], thread_id=thread, **given)
        while run.status != "done":
            assert len(story) < 200
            app = process()
            if run.status == "dead" and not rescue(app):
                story.append(("error", run.error.partition(":")[0]))
                return story
            if run.status == "waiting":
                story.append(pause(run.values, run.interrupts))
                answers = {each.id: case.answer(each.value) for each in run.interrupts}
                app.resume(thread, answers, breakpoint=[each.id for each in run.breakpoints])
            assert step(app)
            run = app.get(thread)
        story.append(("done", typed(run.values)))
    return story
