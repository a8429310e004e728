"""The kill benchmark's receiver, in a process of its own. It can hold a call while its sender is struck."""

import json
import random
import threading
from collections import Counter, defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

ARRIVED, APPLIED, ANSWERED = "before the call was applied", "after it was applied", "just after the reply"
_MOST_STRIKES = 2  # on one call: a step whose worker dies six times is rightly a dead letter
_CHANCES = {"model": 0.08, "unmarked": 0.25}  # they come first and often, and would draw most of the strikes


def serve(driver, armed, seed):
    """While `armed` can be acquired, a call is reported on `driver`, and waits for a word back."""
    rng, lock, numbers = random.Random(seed), threading.Lock(), count(1)
    ledger, by_key, strikes = defaultdict(list), {}, Counter()

    def apply(call, key):
        with lock:
            if key is None or key not in by_key:
                by_key[key] = next(numbers)
                ledger[call].append(by_key[key])
            return by_key[key]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            with suppress(OSError, ValueError, TypeError):  # its sender was killed part way
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                if request["verb"] == "apply":
                    self.apply(request["pid"], request["call"], request.get("key"))
                elif request["verb"] == "find":
                    self.reply(next(iter(ledger.get(request["call"], ())), None))
                else:
                    self.reply(ledger)

        def apply(self, pid, call, key):
            moment = None
            chance = _CHANCES.get(call.split()[0], 0.5)
            if strikes[call] < _MOST_STRIKES and rng.random() < chance and armed.acquire(False):
                strikes[call] += 1
                (moment,) = rng.choices([ARRIVED, APPLIED, ANSWERED], [2, 5, 3])
            if moment == ARRIVED and self.hold(pid, call, moment) == "killed" and rng.random() < 0.7:
                return  # the request died with its sender
            receipt = apply(call, key)
            if moment == APPLIED:
                self.hold(pid, call, moment)
            try:
                self.reply(receipt)
            finally:
                if moment == ANSWERED:
                    self.hold(pid, call, moment)

        def hold(self, *about):
            driver.send(about)
            return driver.recv()

        def reply(self, value):
            with lock:
                body = json.dumps(value).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.socket.listen(256)
    server.handle_error = lambda *_: None
    driver.send(server.server_port)
    server.serve_forever()
