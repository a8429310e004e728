"""gRPC channels to Google's services or their emulators, opened on first use and never across a fork."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from onceward.errors import OncewardError
from onceward.storage.ports import Unavailable

_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", 120_000),
    # The default grows to two minutes, which would outlast a short outage.
    ("grpc.max_reconnect_backoff_ms", 2000),
    # A retry policy fetched from DNS could replay a commit unseen.
    ("grpc.service_config_disable_resolution", 1),
    # Read a stream on the caller's thread, instead of starting one for each call.
    ("SingleThreadedUnaryStream", 1),
]
_NEEDS_AN_OPERATOR = {
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.FAILED_PRECONDITION,
}


class NotSetUp(Unavailable, OncewardError):
    """The deployment lacks something. Not the request's fault, so its message is delivered again."""


def open_channel(host: str, emulator: str | None) -> grpc.Channel:
    if emulator:
        return grpc.insecure_channel(emulator, [*_OPTIONS, ("grpc.enable_http_proxy", 0)])
    from google.api_core.grpc_helpers import create_channel
    from google.auth.exceptions import DefaultCredentialsError

    try:
        channel: grpc.Channel = create_channel(
            f"{host}:443", default_scopes=["https://www.googleapis.com/auth/cloud-platform"], options=_OPTIONS
        )
    except DefaultCredentialsError:
        raise NotSetUp(f"no credentials for {host}: run `gcloud auth application-default login`") from None
    return channel


def client_on(channel: grpc.Channel, client_class: Any) -> Any:
    """A generated client. Given a channel, it looks for no credentials of its own."""
    return client_class(transport=client_class.get_transport_class("grpc")(channel=channel))


def failure(resource: str, code: grpc.StatusCode | None, reason: str) -> Unavailable:
    kind = NotSetUp if code in _NEEDS_AN_OPERATOR else Unavailable
    first_line = reason.partition("\n")[0]
    return kind(f"{resource}: {(code or grpc.StatusCode.UNKNOWN).name}: {first_line}")


@contextmanager
def calling(resource: str) -> Iterator[None]:
    """Turns a generated client's errors into the port's."""
    from google.api_core.exceptions import GoogleAPICallError

    try:
        yield
    except GoogleAPICallError as error:
        raise failure(resource, error.grpc_status_code, error.message) from None
