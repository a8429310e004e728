"""Onceward on the Spanner and Cloud Tasks emulators."""

import http.client
import json
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

from langgraph.graph import END, START, StateGraph

from benchmarks.peers import workloads
from benchmarks.peers.embedded import BURST_SECONDS, Embedded
from benchmarks.peers.player import Player
from benchmarks.peers.savers import Plain
from benchmarks.peers.services import ROOT
from onceward import App
from onceward.backends.google.spanner import SpannerStore
from onceward.backends.google.spanner_schema import CELLS, RECORDS
from onceward.backends.google.tasks import tasks_client
from onceward.backends.sqlite.store import SqliteStore
from onceward.emulators import servers
from onceward.emulators.stack import PROJECT
from onceward.settings import Settings
from onceward.storage.layout import thread_part
from onceward.storage.ports import Backend, Insert, KeyRange, Wake

_LOCATION = f"projects/{PROJECT}/locations/local"


class Database:
    """A new, migrated database of the player's own."""

    def __init__(self, folder, links):
        from google.auth.credentials import AnonymousCredentials
        from google.cloud import spanner
        from google.cloud.spanner_v1 import _helpers

        os.environ["SPANNER_EMULATOR_HOST"] = links["spanner"]
        _helpers._cloud_region = "global"  # or the client asks the metadata server, even in emulator mode
        client = spanner.Client(PROJECT, credentials=AnonymousCredentials())
        self.theirs = client.instance("peers").database(folder.name)
        self.name = self.theirs.name
        self.store = SpannerStore(self.name)
        self.store.migrate()

    def stored(self):
        """Keys and values. The emulator cannot say what indexes and Spanner's own overhead would add."""
        size = " + ".join(f"IFNULL(BYTE_LENGTH(r.{column}), 0)" for column in ("Part", "Key", "Lane", *CELLS))
        with self.theirs.snapshot() as snapshot:
            return snapshot.execute_sql(f"SELECT SUM({size} + 24) FROM {RECORDS} r").one()[0] or 0


class Saver(Plain):
    def __init__(self, stack, folder, links):
        from onceward import SpannerSaver

        database = Database(folder, links)
        self.saver, self.stored = SpannerSaver(database.theirs), database.stored
        super().__init__(stack, folder, links)


class Burst(Embedded):
    """`start`, as the step function calls it. A run that ends within its burst never uses the queue."""

    def __init__(self, stack, folder, links):
        database = Database(folder, links)
        settings = Settings(burst_seconds=BURST_SECONDS)
        self.app = App(workloads.compiled(), settings=settings, backend=Backend(database.store))
        self.stored = database.stored


class Functions(Player):
    """The real step function under gunicorn, one step for each request from the Cloud Tasks emulator."""

    def __init__(self, stack, folder, links, ports):
        self.database = Database(folder, links)
        self.stored = self.database.stored
        self.bell = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        self.bell.bind(("127.0.0.1", 0))
        self.bell.settimeout(120)
        graphs = {name: f"benchmarks.peers.served:{name}" for name in workloads.WORKS}
        (folder / "langgraph.json").write_text(json.dumps({"dependencies": [str(ROOT)], "graphs": graphs}))
        queue = f"{_LOCATION}/queues/steps"
        os.environ.update(
            CLOUD_TASKS_EMULATOR_HOST=links["tasks"],
            ONCEWARD_SPANNER_DATABASE=self.database.name,
            ONCEWARD_TASK_QUEUES=queue,
            ONCEWARD_STEP_URL=f"http://{links['front']}/",
            ONCEWARD_GRAPHS=str(folder / "langgraph.json"),
            BENCHMARK_BELL_PORT=str(self.bell.getsockname()[1]),
        )
        with tasks_client(links["tasks"]) as tasks:
            tasks.create_queue(parent=_LOCATION, queue={"name": queue}, timeout=60)
        self.functions = [stack.enter_context(servers.function("step", {}, port)) for port in ports]
        self.app = App(workloads.compiled())

    def run(self, work, input, thread_id):
        self.app.submit(work, input, thread_id=thread_id, config=workloads.CONFIG)
        return self.result(thread_id)

    def result(self, thread_id):
        self.bell.recv(1)  # polling all along would take a core from the run
        while (run := self.app.get(thread_id)).status == "running":
            pass
        return run.values


class ColdStart(Functions):
    def sample(self, name, seconds):
        """From starting the process to its reply: the first step is committed and the second is queued."""
        [function], work = self.functions, workloads.WORKS["line"]
        function.kill()
        unqueued = App(self.app.graphs, backend=Backend(self.database.store))
        thread_id = unqueued.submit("line", work.input()).thread_id
        request = http.client.HTTPConnection(function.address, timeout=120)
        began = time.perf_counter()
        function.start()
        while request.sock is None and function.running:
            try:
                request.connect()
            except ConnectionRefusedError:
                time.sleep(0.002)
        request.request("POST", "/", json.dumps({"thread_id": thread_id}))
        status = request.getresponse().status
        took = time.perf_counter() - began
        request.close()
        assert status == 204, f"the step function answered {status}"
        work.check(self.result(thread_id))
        return took, None, 1, 1


class Import(Player):
    def sample(self, name, seconds):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", "from langgraph.graph import StateGraph"], check=True)
        return time.perf_counter() - began, None, 1, 1


class Takeover(Player):
    """A worker hangs in a last step until its lease ends. One that is new to the thread takes over."""

    def __init__(self, stack, folder, links, steps):
        self.steps, self.pool = steps, ThreadPoolExecutor(1)
        database = Database(folder, links)
        hasty = Settings(burst_seconds=BURST_SECONDS, lease_seconds=0.1, step_seconds=0.05)
        self.direct = SpannerStore(database.name, emulator=links["direct spanner"])
        local = Backend(SqliteStore(folder / "first.db"))
        self.first = App({"loop": self._loop(self._hang)}, settings=hasty, backend=local)
        self.second = App({"loop": self._loop(self._arrive)}, backend=Backend(database.store))

    def sample(self, name, seconds):
        self.hanging, self.released = threading.Event(), threading.Event()
        thread_id, input = uuid.uuid4().hex, workloads.WORKS["line"].input()
        first = self.pool.submit(
            self.first.start, "loop", input, thread_id=thread_id, config=workloads.CONFIG
        )
        while not self.hanging.wait(0.1):
            assert not first.done(), first.result()
        while (head := self.first.thread(thread_id).head).due() > time.time() - 0.02:
            time.sleep(0.05)
        # Copied in one commit, as 1,000 commits would slow the emulator's reads, whatever the runtime.
        rows = self.first.backend.store.read([KeyRange.under(thread_part(thread_id))])
        self.direct.commit([Insert(row) for row in rows])
        time.sleep(0.05)
        began, cpu = time.perf_counter(), time.process_time()
        self.second.invoke(Wake(thread_id, head.frames))
        self.released.set()
        first.result()
        assert self.second.get(thread_id).values == input | {"count": self.steps}
        return self.arrived[0] - began, self.arrived[1] - cpu, 1, 1

    def _hang(self, state):
        if state["count"] == self.steps - 1:
            self.hanging.set()
            self.released.wait()
        return workloads.count(state)

    def _arrive(self, state):
        self.arrived = time.perf_counter(), time.process_time()
        return workloads.count(state)

    def _loop(self, node):
        builder = StateGraph(workloads.Line).add_node("step", node).add_edge(START, "step")
        builder.add_conditional_edges("step", lambda state: "step" if state["count"] < self.steps else END)
        return builder.compile()
