"""The jobs behind jobs/. A failure is one line and exit status 1, which Cloud Run retries."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from onceward.backends.connect import connect
from onceward.errors import OncewardError
from onceward.storage.ports import Unavailable
from onceward.telemetry.process import reporting

log = logging.getLogger("onceward")


@contextmanager
def job(name: str) -> Iterator[None]:
    logging.basicConfig(format="%(message)s")  # unless `reporting` replaces it with JSON
    log.setLevel(logging.INFO)
    try:
        with reporting(name):
            yield
    except (OncewardError, Unavailable) as error:
        log.error("%s: %s", name, error)
        sys.exit(1)


@job("migrate")
def migrate() -> None:
    connect().store.migrate()
    log.info("migrate: the schema is up to date")


@job("sweep")
def sweep() -> None:
    from onceward.app import App

    log.info("sweep: %s", App().sweep())


@job("digest")
def digest() -> None:
    from onceward.app import App

    App().dead_letters.digest()
    log.info("digest: asked for")
