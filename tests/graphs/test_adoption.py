"""Each thread is begun by LangGraph itself, with one of its checkpointers, and carried on by Onceward."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.channels import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Interrupt, Send, interrupt

from onceward.errors import NotFound, OncewardError, Refused
from onceward.runs import adoption
from onceward.saver.interface import StoreSaver
from tests.support.graphs import State, Tally, asking, count_up, fail, repeat
from tests.support.world import Killed, World

T = {"configurable": {"thread_id": "t"}}


def sqlite_saver(path=":memory:", **options):
    return SqliteSaver(sqlite3.connect(path, check_same_thread=False, **options))


@pytest.fixture(params=["SqliteSaver", "InMemorySaver"])
def saver(request):
    return sqlite_saver() if request.param == "SqliteSaver" else InMemorySaver()


def chat(saver, tally=None):
    return (Tally() if tally is None else tally).line("a", "b").compile(saver)


def turn(world, input=None, graph="g", **options):
    world.app().submit(graph, input or {"log": ["new"]}, thread_id="t", **options)
    world.drain()
    return world.app().get("t")


def answer(world, answers=None):
    world.app().resume("t", answers)
    world.drain()
    return world.app().get("t")


def pending(run_or_state):
    return {each.value: each.id for each in run_or_state.interrupts}


def test_a_conversation_goes_on_with_its_whole_history(store, saver):
    graph = chat(saver)
    for word in ("one", "two"):
        graph.invoke({"log": [word]}, T)
    world, old = World(store, {"g": graph}), list(graph.get_state_history(T))

    def facts(states):
        return [
            (
                it.values,
                it.next,
                it.config["configurable"]["checkpoint_id"],
                it.created_at,
                it.metadata["step"],
            )
            for it in states
        ]

    assert facts(world.app().get_state_history("t")) == facts(old)
    assert world.app().get("t").status == "done" and not world.ends.items and not world.queue.items
    assert turn(world).values["log"] == ["one", "a", "b", "two", "a", "b", "new", "a", "b"]
    assert list(graph.get_state_history(T)) == old
    world.app().update_state("t", {"log": ["fork"]}, checkpoint_id=facts(old)[4][2])
    assert world.app().get_state("t").values["log"] == ["one", "a", "b", "fork"]


@pytest.mark.parametrize(
    "use",
    [
        lambda app: app.submit("g", {}, thread_id="t"),
        lambda app: app.start("g", {}, config=T),
        lambda app: app.get("t"),
        lambda app: app.threads.get("t"),
        lambda app: app.get_state("t"),
        lambda app: app.update_state("t", {"n": 1}),
    ],
)
def test_any_first_use_adopts(store, use):
    graph = chat(InMemorySaver())
    graph.invoke({"log": ["old"]}, T)
    world = World(store, {"other": Tally().line("x"), "g": graph})
    use(world.app())
    world.graphs = {"g": chat(None)}
    assert world.app().get_state("t").values["log"][:3] == ["old", "a", "b"]


def test_a_thread_that_is_nowhere_is_not_found_and_then_starts_empty(store, saver):
    world = World(store, {"g": chat(saver)})
    with pytest.raises(NotFound):
        world.app().get("t")
    assert turn(world).values["log"] == ["new", "a", "b"]


# Each of these is paused, and takes answers until it ends.


def side_by_side(tally, *nodes):
    builder = StateGraph(State)
    for name, body in nodes:
        builder.add_node(name, tally.node(name, body) if not hasattr(body, "invoke") else body)
        builder.add_edge(START, name)
    return builder


def several_questions(tally):
    return tally.line("before", ("ask", asking("one", "two", "three")), "after")


def beside_finished_siblings(tally):
    return side_by_side(
        tally, ("done", None), ("quiet", lambda state: None), ("x", asking("x")), ("y", asking("y"))
    )


def in_sends(tally):
    builder = StateGraph(State).add_node("w", tally.node("w", lambda n: {"log": [interrupt(n) if n else n]}))
    return builder.add_conditional_edges(START, lambda state: [Send("w", n) for n in range(3)])


def two_levels_down(tally):
    inner = tally.line("i1", ("ask", asking("one", "two")), "i2", ("again", asking("three"))).compile()
    return tally.line("before", ("middle", tally.line("m1", ("inner", inner), "m2").compile()), "after")


def siblings_in_a_subgraph(tally):
    return tally.line(("sub", beside_finished_siblings(tally).compile()))


def subgraphs_then_the_caller(tally):
    first, second = tally.line("f").compile(), tally.line("s", ("ask", asking("inner"))).compile()

    def call(state):
        return {"log": [*first.invoke({})["log"], *second.invoke({})["log"], interrupt("outer")]}

    return tally.line(("call", call))


def in_a_stateful_subgraph(tally):
    return tally.line(("sub", tally.line("s", ("ask", asking("one", "two")), "t").compile(checkpointer=True)))


def in_tasks(tally):
    work, ask = task(name="work")(tally.node("work")), task(name="ask")(lambda q: interrupt(q))

    def call(state):
        return {"log": [work({}).result(), ask("task").result(), interrupt("caller"), work({}).result()]}

    return tally.line(("call", call))


class Deltas(TypedDict):
    log: Annotated[
        list,
        DeltaChannel(lambda log, writes: [*log, *(x for each in writes for x in each)], snapshot_frequency=3),
    ]


def with_delta_channels(tally):
    inner = tally.line("i1", ("ask", asking("one")), "i2", "i3", ("again", asking("two")), schema=Deltas)
    return tally.line("a", ("sub", inner.compile()), "b", "c", ("ask", asking("three")), schema=Deltas)


def agents_in_tool_calls(tally):
    inner = tally.line(
        "i1", ("ask", lambda state: {"log": [interrupt(state["n"]) if state["n"] else 0]})
    ).compile()

    @tool
    def agent(n: int):
        """Runs a sub-agent."""
        return str(inner.invoke({"n": n})["log"])

    calls = [{"name": "agent", "args": {"n": n}, "id": f"c{n}"} for n in (0, 1)]

    def call(state, config):
        replies = ToolNode([agent]).invoke([AIMessage("", tool_calls=calls)], config | {"max_concurrency": 1})
        return {"log": [reply.content for reply in replies]}

    return tally.line(("call", call))


def answers_to(interrupts):
    first = min(interrupts, key=lambda each: str(each.value))
    return {first.id: f"to {first.value}"}


@pytest.mark.parametrize(
    ("build", "answered"),
    [
        (build, answered)
        for build, pauses in [
            (several_questions, 3),
            (beside_finished_siblings, 2),
            (in_sends, 2),
            (two_levels_down, 3),
            (siblings_in_a_subgraph, 2),
            (subgraphs_then_the_caller, 2),
            (in_a_stateful_subgraph, 2),
            (in_tasks, 2),
            (with_delta_channels, 3),
            (agents_in_tool_calls, 1),
        ]
        for answered in range(pauses)
    ],
)
def test_a_paused_thread_ends_as_it_would_have(store, saver, build, answered):
    expected, tally = Tally(), Tally()
    reference, graph = build(expected).compile(InMemorySaver()), build(tally).compile(saver)
    values = reference.invoke({"log": ["in"]}, T)
    while asked := reference.get_state(T).interrupts:
        values = reference.invoke(Command(resume=answers_to(asked)), T)
    graph.invoke({"log": ["in"]}, T)
    for _ in range(answered):
        graph.invoke(Command(resume=answers_to(graph.get_state(T).interrupts)), T)
    old, world = graph.get_state(T), World(store, {"g": graph})

    run = world.app().get("t")
    assert (run.status, run.values, pending(run)) == ("waiting", old.values, pending(old))
    assert world.app().get_state("t").next == old.next
    while run.interrupts:
        before = pending(run)
        run = answer(world, answers_to(run.interrupts))
        assert all(before[value] == id for value, id in pending(run).items() if value in before)
        assert len(before.keys() - pending(run).keys()) == 1
    assert (run.status, run.values) == ("done", values)
    assert tally <= expected and tally.keys() == expected.keys()
    if build is not with_delta_channels:  # whose finished subgraph would be asked again
        assert turn(world).status == "waiting"


def test_an_id_from_a_release_that_gave_all_of_a_nodes_questions_one_id(store):
    graph = several_questions(Tally()).compile(saver := InMemorySaver())
    [first] = graph.invoke({}, T)["__interrupt__"]
    graph.invoke(Command(resume="1"), T)
    state = graph.get_state(T)
    saver.put_writes(state.config, [("__interrupt__", [Interrupt("two", first.id)])], state.tasks[0].id)
    world = World(store, {"g": graph})
    run = answer(world, {first.id: "2"})
    assert answer(world, {pending(run)["three"]: "3"}).values["log"] == ["before", "1", "2", "3", "after"]


def test_a_question_whose_node_failed_on_its_answer_takes_a_new_one(store, saver):
    graph = Tally().line(("ask", lambda state: {"n": int(interrupt("?"))})).compile(saver)
    [asked] = graph.invoke({}, T)["__interrupt__"]
    with pytest.raises(ValueError, match="invalid literal"):
        graph.invoke(Command(resume={asked.id: "x"}), T)
    assert answer(World(store, {"g": graph}), {asked.id: "7"}).values["n"] == 7


@pytest.mark.parametrize("questions", [("pay A?", "pay B?"), ("pay?", "pay?")])
def test_one_old_answer_approves_one_of_several_tool_calls(store, questions):
    paid = []

    @tool
    def pay(n: int):
        """Pays."""
        paid.append((n, interrupt(questions[n])))

    calls = [{"name": "pay", "args": {"n": n}, "id": f"c{n}"} for n in (0, 1)]
    builder = StateGraph(MessagesState).add_node("tools", ToolNode([pay])).add_edge(START, "tools")
    graph = builder.compile(InMemorySaver())
    [asked] = graph.invoke({"messages": [AIMessage("", tool_calls=calls)]}, T)["__interrupt__"]
    run = answer(World(store, {"g": graph}), {asked.id: "yes"})
    assert [(questions[n], said) for n, said in paid] == [(asked.value, "yes")]
    assert [each.id != asked.id for each in run.interrupts] == [True]


@pytest.mark.parametrize("ours", [False, True])
def test_transcripts_and_the_memory_of_a_stateful_subgraph(store, ours):
    saver = StoreSaver(store) if ours else InMemorySaver()

    class Talk(TypedDict):
        messages: Annotated[list, TranscriptChannel(list)]

    def reply(state):
        return {"messages": [AIMessage(str(len(state["messages"])))]}

    inner = Tally().line(("reply", reply), schema=Talk).compile(checkpointer=True)
    builder = Tally().line(
        ("call", lambda state: reply(inner.invoke({"messages": [("user", "hi")]}))), schema=Talk
    )
    graph, said = builder.compile(saver), {"messages": [("user", "hello")]}
    for _ in range(2):
        graph.invoke(said, T)
    run = turn(World(store, {"g": graph}), said)
    assert [message.content for message in run.values["messages"]] == [
        "hello",
        "2",
        "hello",
        "4",
        "hello",
        "6",
    ]


def test_an_entrypoint_keeps_its_previous_value(store, saver):
    @entrypoint(checkpointer=saver)
    def total(numbers, *, previous=None):
        return sum(numbers) + (previous or 0)

    total.invoke([1, 2], T)
    assert turn(World(store, {"g": total}), [4]).values == 7


@pytest.mark.parametrize("stop", ["breakpoint", "inner breakpoint", "error"])
def test_a_run_that_stopped_part_way_waits_for_a_person(store, saver, stop):
    tally, failures = Tally(), [ValueError()] if stop == "error" else []

    def flaky(state):
        if failures:
            raise failures.pop()

    inner = tally.line("i", ("j", flaky)).compile(
        interrupt_before=["j"] if stop == "inner breakpoint" else []
    )
    graph = tally.line("a", ("sub", inner)).compile(
        saver, interrupt_before=["sub"] if stop == "breakpoint" else []
    )
    with pytest.raises(ValueError) if failures else nullcontext():
        graph.invoke({}, T)
    world, before = World(store, {"g": graph}), tally.copy()
    assert turn(world).status == "waiting" and tally == before
    (gate,) = world.app().queries.detail("t").breakpoints
    world.app().resume("t", breakpoint=gate.id)
    world.app().invoke(world.take())
    assert tally == {"a": 1, "i": 1}
    assert world.app().get_state("t").values["log"] == ["a", "a", "i"]


def test_a_question_that_a_subgraph_got_past_is_not_pending(store, saver):
    graph = (
        Tally().line(("sub", Tally().line(("ask", asking("?")), ("fails", fail)).compile())).compile(saver)
    )
    graph.invoke({}, T)
    with pytest.raises(ValueError, match="broken"):
        graph.invoke(Command(resume="yes"), T)
    run = World(store, {"g": graph}).app().get("t")
    assert (run.status, run.interrupts) == ("waiting", ())


def test_an_adopted_thread_is_archived_and_restored(store):
    graph = chat(InMemorySaver())
    graph.invoke({"log": ["old"]}, T)
    world = World(store, {"g": graph})
    world.app().get("t")
    world.clock.time += 86400
    world.app().archive(0.5)
    assert world.app().threads.get("t").archived
    assert turn(world).values["log"] == ["old", "a", "b", "new", "a", "b"]


def test_what_was_given_with_an_answer_is_kept(store, saver):
    seen = []

    def asks(state, config):
        seen.append((interrupt("one"), interrupt("two"), state["n"], config["configurable"]["user"]))

    graph, config = (
        Tally().line(("asks", asks)).compile(saver),
        {"configurable": {"thread_id": "t", "user": "ada"}},
    )
    graph.invoke({"n": 0}, config)
    [asked] = graph.invoke(Command(resume="1", update={"n": 5}), config)["__interrupt__"]
    answer(World(store, {"g": graph}), {asked.id: "2"})
    assert seen == [("1", "2", 5, "ada")]


def test_a_pause_at_a_node_that_is_gone_is_refused(store, saver):
    Tally().line("a", ("gone", asking("?"))).compile(saver).invoke({}, T)
    with pytest.raises(Refused, match="cannot adopt thread 't': the run is at node 'gone'"):
        turn(World(store, {"g": chat(saver)}))


def test_an_unreadable_database_refuses_new_threads_but_not_adopted_ones(store):
    graph = chat(saver := sqlite_saver())
    graph.invoke({}, T)
    world = World(store, {"g": graph})
    world.app().get("t")
    saver.conn.close()
    for use in (lambda app: app.submit("g", {}, thread_id="u"), lambda app: app.get("u")):
        with pytest.raises(OncewardError, match="cannot read the checkpointer of graph 'g'"):
            use(world.app())
    assert len(world.app().runs()) == 1 and turn(world).status == "done"


def test_the_old_database_may_be_read_only(store, tmp_path):
    chat(saver := sqlite_saver(path := tmp_path / "old.db")).invoke({"log": ["old"]}, T)
    saver.conn.close()
    before = path.read_bytes()
    world = World(store, {"g": chat(sqlite_saver(f"file:{path}?mode=ro", uri=True))})
    assert turn(world).values["log"][0] == "old"
    world.app().delete("t")
    assert path.read_bytes() == before


@pytest.mark.parametrize("used", [True, False])
def test_a_deleted_thread_is_never_adopted_again(store, saver, used):
    graph = chat(saver)
    graph.invoke({"log": ["secret"]}, T)
    world = World(store, {"g": graph})
    if used:
        world.app().get("t")
    world.app().delete("t")
    with pytest.raises(NotFound):
        world.app().get("t")
    with world.app().adoption.importing("g") as source:
        assert source.adopt("t") == "deleted"
    assert turn(world).values["log"] == ["new", "a", "b"]


def test_a_deletion_during_the_copying_wins(store):
    graph = chat(InMemorySaver())
    graph.invoke({}, T)
    world = World(store, {"g": graph})
    world.store.at_commit(1, lambda commit: (world.app().delete("t"), commit()))
    with pytest.raises(NotFound):
        world.app().get("t")


@pytest.fixture
def long_thread(store, monkeypatch):
    """Its 12 checkpoints take four commits."""
    monkeypatch.setattr(adoption, "FRAMES_A_COMMIT", 3)
    graph = repeat(Tally().line(("count", count_up)), "count", 10).compile(InMemorySaver())
    graph.invoke({"n": 0}, T)
    return World(store, {"g": graph})


def killed_at(world, number, landed=True):
    def die(commit):
        if landed:
            commit()
        raise Killed

    world.store.at_commit(number, die)
    with pytest.raises(Killed):
        world.app().get("t")


def assert_whole(world):
    assert [state.values.get("n") for state in world.app().get_state_history("t")] == [
        *range(10, -1, -1),
        None,
    ]
    assert world.app().thread("t").head.frames[1] == 12
    assert [run.status for run in world.app().runs()] == ["done"]


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_a_killed_adoption_is_carried_on(long_thread, number):
    killed_at(long_thread, number)
    assert_whole(long_thread)


@pytest.mark.parametrize("number", [1, 2, 4])
def test_an_adopter_that_is_overtaken_adds_nothing(long_thread, number):
    long_thread.store.at_commit(number, lambda commit: (long_thread.app().get("t"), commit()))
    assert_whole(long_thread)


def test_adopters_may_race(long_thread):
    with ThreadPoolExecutor(4) as pool:
        assert {run.values["n"] for run in pool.map(lambda _: long_thread.app().get("t"), range(4))} == {10}
    assert_whole(long_thread)


def test_nothing_runs_on_half_of_a_history(long_thread):
    killed_at(long_thread, 2)
    long_thread.graphs = {"g": long_thread.graphs["g"].builder}
    with pytest.raises(Refused, match="only partly adopted"):
        long_thread.app().resume("t")
    assert long_thread.app().submit("g", {"n": 0}, thread_id="t").status == "waiting"


def test_a_half_copied_thread_can_be_deleted(long_thread):
    killed_at(long_thread, 2)
    long_thread.app().delete("t")
    with pytest.raises(NotFound):
        long_thread.app().get("t")


def test_graphs_that_share_a_checkpointer_each_get_their_own_threads(store):
    saver = InMemorySaver()
    graphs = {"g": chat(saver), "twin": chat(saver), "asks": several_questions(Tally()).compile(saver)}
    graphs["asks"].invoke({}, T)
    graphs["twin"].invoke({}, {"configurable": {"thread_id": "named", "graph_id": "twin"}})
    graphs["twin"].invoke({}, {"configurable": {"thread_id": "either"}})
    app = World(store, graphs).app()
    with app.adoption.importing("g") as source:
        assert [source.adopt(each) for each in ("t", "named")] == ["another graph's"] * 2
    assert (app.get("t").graph, app.get("named").graph) == ("asks", "twin")
    with pytest.raises(Refused, match="could belong to graph 'g' or 'twin'"):
        app.get("either")
    with app.adoption.importing("twin") as source:
        assert source.adopt("either") == "done"


class OnlyAsync(BaseCheckpointSaver):
    def __init__(self, inner):
        super().__init__()
        self.aget_tuple, self.alist = inner.aget_tuple, inner.alist


@pytest.mark.parametrize("how", ["only async", "factory", "its own loop", "blocking its own loop"])
def test_an_async_checkpointer(store, tmp_path, how):
    builder, path = with_delta_channels(Tally()), str(tmp_path / "old.db")
    [asked] = builder.compile(old := InMemorySaver() if how == "only async" else sqlite_saver(path)).invoke(
        {}, T
    )["__interrupt__"]

    @asynccontextmanager
    async def factory():
        async with AsyncSqliteSaver.from_conn_string(path) as saver:
            yield builder.compile(saver)

    def go_on(graph):
        world = World(store, {"g": graph})
        with world.app().adoption.importing("g") as source:
            assert source.thread_ids() == ["t"]
        return list(pending(answer(world, {asked.id: "yes"})))

    async def in_a_program():
        async with factory() as graph:
            return await asyncio.to_thread(go_on, graph) if how == "its own loop" else go_on(graph)

    if how.endswith("loop"):
        assert asyncio.run(in_a_program()) == ["two"]
    else:
        assert go_on(factory if how == "factory" else builder.compile(OnlyAsync(old))) == ["two"]


@pytest.mark.parametrize("paused", [False, True])
def test_a_factory_that_works_only_for_a_run_never_starts_from_nothing(store, paused):
    saver = InMemorySaver()
    chat(saver).invoke({"log": ["old"]}, T, interrupt_before=["b"] if paused else None)

    def factory(runtime):
        return chat(saver, runtime.execution_runtime.context)

    run = turn(World(store, {"g": factory}))
    if paused:
        assert run.status == "dead" and "unfinished run in the graph's own checkpointer" in str(run.error)
    else:
        assert run.values["log"] == ["old", "a", "b", "new", "a", "b"]
