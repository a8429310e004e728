"""How a message on the dead-letter topic says what it is."""

TYPE = "onceward_event"  # the attribute
TICK, DIGEST = "tick", "digest"  # the sweep and the digest job ask the consumer to do what is due
