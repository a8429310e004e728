"""A complete LangGraph checkpointer on the store port, usable without the runtime."""

from onceward.saver.interface import StoreSaver

__all__ = ["StoreSaver"]
