"""Real clients' exceptions, against a server that misbehaves."""

import asyncio
import socket
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import openai
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from onceward.effects.failures import SendStatus, send_status
from tests.tools.parts import answered

NOT_SENT, REFUSED, UNKNOWN, OTHER = SendStatus


class Misbehaving(BaseHTTPRequestHandler):
    def do_GET(self):
        how = self.path.split("/")[1]
        if how == "hangs":
            self.rfile.read(1)  # until the client gives up
        elif how != "drops":
            self.send_response(200 if how == "cuts" else int(how))
            self.send_header("Content-Length", "9" if how == "cuts" else "0")
            self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def urls():
    with ThreadingHTTPServer(("127.0.0.1", 0), Misbehaving) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # ours, and not listening
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield (
            lambda how: (
                f"http://127.0.0.1:{(deaf if how == 'refuses' else server.socket).getsockname()[1]}/{how}"
            )
        )
        server.shutdown()


async def with_async_httpx(url, timeout):
    async with httpx.AsyncClient(timeout=timeout, verify=False) as client:
        (await client.get(url)).raise_for_status()


def with_openai(url, timeout):
    with openai.OpenAI(base_url=url, api_key="none", timeout=timeout, max_retries=0) as client:
        client.models.list()


def with_urllib(url, timeout):
    with urllib.request.urlopen(url, timeout=timeout) as reply:
        reply.read()


CLIENTS = {
    "httpx": lambda url, timeout: httpx.get(url, timeout=timeout, verify=False).raise_for_status(),
    "async httpx": lambda url, timeout: asyncio.run(with_async_httpx(url, timeout)),
    "requests": lambda url, timeout: requests.get(url, timeout=timeout).raise_for_status(),
    "openai": with_openai,
    "urllib": with_urllib,
}
EXPECTED = {"refuses": NOT_SENT, "429": NOT_SENT, "401": NOT_SENT, "400": REFUSED, "402": REFUSED}
EXPECTED |= dict.fromkeys(["hangs", "drops", "cuts", "408", "409", "500", "503"], UNKNOWN)


def raised(function, *args):
    with pytest.raises(Exception) as caught:
        function(*args)
    return caught.value


@pytest.mark.parametrize("client", CLIENTS)
def test_each_clients_errors(urls, client):
    got = {
        how: send_status(raised(CLIENTS[client], urls(how), 0.3 if how == "hangs" else 20))
        for how in EXPECTED
    }
    assert got == EXPECTED


@pytest.mark.parametrize("client", CLIENTS)
def test_a_refusal_that_follows_a_lost_reply_is_unknown(urls, client):
    def twice():
        try:
            CLIENTS[client](urls("drops"), 20)
        except Exception:
            CLIENTS[client](urls("refuses"), 20)

    assert send_status(raised(twice)) is UNKNOWN


def linked(error, *, cause=None, context=None):
    error.__cause__, error.__context__ = cause, context or cause
    return error


@pytest.mark.parametrize(
    ("error", "sent"),
    [
        (ConnectionError(), UNKNOWN),
        (socket.gaierror(), NOT_SENT),
        (linked(httpx.ConnectTimeout(""), cause=TimeoutError()), NOT_SENT),
        (linked(openai.APITimeoutError(answered(400).request), cause=httpx.ConnectTimeout("")), NOT_SENT),
        (linked(ValueError(), cause=ConnectionRefusedError()), NOT_SENT),
        (linked(KeyError(), context=ConnectionRefusedError()), OTHER),
        (linked(KeyError(), context=TimeoutError()), UNKNOWN),
        (linked(ConnectionRefusedError(), context=TimeoutError()), UNKNOWN),
        (ExceptionGroup("", [ConnectionRefusedError(), answered(429)]), NOT_SENT),
        (ExceptionGroup("", [ConnectionRefusedError(), KeyError()]), OTHER),
        (ExceptionGroup("", [KeyError(), ExceptionGroup("", [answered(502)])]), UNKNOWN),
    ],
)
def test_causes_and_groups(error, sent):
    assert send_status(error) is sent


KINDS = [
    KeyError,
    ConnectionRefusedError,
    ConnectionError,
    lambda: httpx.ConnectError(""),
    lambda: answered(429),
]


@given(st.lists(st.tuples(st.sampled_from(KINDS), st.booleans()), max_size=70), st.booleans())
def test_nothing_that_wraps_a_read_timeout_hides_it(links, circular):
    error = first = httpx.ReadTimeout("")
    for kind, as_cause in links:
        error = linked(kind(), **{"cause" if as_cause else "context": error})
    if circular:
        first.__context__ = error
    assert send_status(error) is UNKNOWN
