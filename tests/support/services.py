"""Fixtures for the real services that tests run against. Each server starts once per test process."""

import os
import uuid
from contextlib import contextmanager, suppress

import httpx
import pytest

from onceward.backends.sqlite.store import SqliteStore
from onceward.emulators import servers
from onceward.emulators.stack import PROJECT


def missing(advice):
    """A missing program skips the test, except in CI."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(advice)


@contextmanager
def installed():
    try:
        yield
    except servers.Missing as error:
        missing(str(error))


def _server(describe):
    @pytest.fixture(scope="session")
    def fixture():
        with installed():
            server = describe()
        with server:
            yield server.address

    return fixture


spanner_emulator = _server(servers.spanner)
pubsub_emulator = _server(servers.pubsub)
firestore_emulator = _server(servers.firestore)
tasks_emulator = _server(servers.tasks)
redis_server = _server(servers.redis)


@pytest.fixture(params=["sqlite", "spanner"])
def store(request, tmp_path):
    """An empty store, once per back end."""
    if request.param == "spanner":
        return request.getfixturevalue("spanner_store")
    return SqliteStore(tmp_path / "store.db")


@pytest.fixture
def spanner_name(spanner_emulator, monkeypatch):
    """The full name of a database that does not exist yet. Sets SPANNER_EMULATOR_HOST."""
    from onceward.backends.google.grpc import open_channel
    from onceward.backends.google.spanner_schema import admin_client

    monkeypatch.setenv("SPANNER_EMULATOR_HOST", spanner_emulator)
    name = f"projects/{PROJECT}/instances/tests/databases/d{uuid.uuid4().hex[:20]}"
    yield name
    from google.api_core.exceptions import NotFound

    with open_channel("", spanner_emulator) as channel, suppress(NotFound):
        admin_client(channel).drop_database(database=name)  # an instance holds only 100


@pytest.fixture
def spanner_store(spanner_name):
    """An empty `SpannerStore`. Its `.database` is the value for ONCEWARD_SPANNER_DATABASE."""
    from onceward.backends.google.spanner import SpannerStore

    store = SpannerStore(spanner_name)
    store.migrate()
    return store


@pytest.fixture
def spanner_database(spanner_name, spanner_emulator):
    """The client library's `Database`, with no tables."""
    from google.auth.credentials import AnonymousCredentials
    from google.cloud import spanner
    from google.cloud.spanner_v1 import _helpers

    from onceward.backends.google.grpc import open_channel
    from onceward.backends.google.spanner_schema import create_on_emulator

    _helpers._cloud_region = "global"  # or the client asks the metadata server, even in emulator mode
    with open_channel("", spanner_emulator) as channel:
        create_on_emulator(channel, spanner_name)
    client = spanner.Client(PROJECT, credentials=AnonymousCredentials())
    return client.instance("tests").database(spanner_name.rpartition("/")[2])


@pytest.fixture
def redis_url(redis_server):
    """An empty Redis."""
    import redis

    url = f"redis://{redis_server}/0"
    with redis.Redis.from_url(url) as client:
        client.flushall()
    return url


@pytest.fixture
def firestore_host(firestore_emulator, monkeypatch):
    """Sets FIRESTORE_EMULATOR_HOST and GOOGLE_CLOUD_PROJECT, and empties that project's default database."""
    monkeypatch.setenv("FIRESTORE_EMULATOR_HOST", firestore_emulator)
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", PROJECT)
    documents = f"http://{firestore_emulator}/emulator/v1/projects/{PROJECT}/databases/(default)/documents"
    httpx.delete(documents, timeout=60, trust_env=False).raise_for_status()
    return firestore_emulator


@pytest.fixture
def pubsub_host(pubsub_emulator, monkeypatch):
    """Sets PUBSUB_EMULATOR_HOST. Topics outlive a test, so give yours a name of its own."""
    monkeypatch.setenv("PUBSUB_EMULATOR_HOST", pubsub_emulator)
    return pubsub_emulator


@pytest.fixture
def tasks_host(tasks_emulator, monkeypatch):
    """Sets CLOUD_TASKS_EMULATOR_HOST. Queues outlive a test, so give yours a name of its own."""
    monkeypatch.setenv("CLOUD_TASKS_EMULATOR_HOST", tasks_emulator)
    return tasks_emulator
