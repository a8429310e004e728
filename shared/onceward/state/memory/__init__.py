"""LangGraph's long-term memory, on the same database as the runs."""
