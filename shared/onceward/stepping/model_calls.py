"""Hands each call of a chat model the reply that was journalled for it, or keeps the one that it gets."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from langchain_core.outputs import ChatResult

from onceward.effects.model_replay import ModelCall
from onceward.effects.position import here
from onceward.stepping.http_requests import asking_model

if TYPE_CHECKING:
    from onceward.stepping.patches import PatchedCall


@contextmanager
def whole_reply(call: "PatchedCall") -> Iterator[None]:
    position = here.get()
    reply = ModelCall(position, "whole", call.args[0], call.args[1], call.kwargs) if position else None
    if reply and reply.recorded:
        call.result = ChatResult(generations=reply.recorded[0], llm_output=reply.recorded[1])
    with asking_model():
        yield
    if reply and not reply.recorded:
        reply.keep((call.result.generations, call.result.llm_output))


@contextmanager
def streamed_reply(call: "PatchedCall") -> Iterator[None]:
    """Only a reply that was streamed to its end is kept."""
    position, model, options = here.get(), call.args[0], dict(call.kwargs)
    prompt = call.args[1] if len(call.args) > 1 else options.pop("input")
    # A model that cannot stream is invoked, which `whole_reply` sees.
    if position is None or not model._should_stream(async_api=call.is_async, **{**options, "stream": True}):
        yield
        return
    reply = ModelCall(position, "chunks", model, model._convert_input(prompt).to_messages(), options)
    call.result = reply.recorded or None
    yield
    if not reply.recorded:
        reply.keep(call.result)
