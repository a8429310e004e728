"""A graph's state and long-term memory, as stored bytes."""
