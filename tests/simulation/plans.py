"""What a simulated run is to do, drawn at random.

A plan is a list of steps, a step is a list of branches that run side by side, and a branch is a name and a
list of actions. An action is `(kind, operation, manner)`, or `(shape, name, plan)` for a plan inside it.
"""

SHAPES = ("subgraph", "tasks", "tool node", "agent")
_NESTED_RUNS = 0.25
_EFFECTS = ["key", "key", "lookup", "lookup", "neither", "neither", "both"]
_MANNERS = [""] * 12 + ["caught"] * 4 + ["advised", "drifting", "falls back", "loops"]


def actions_in(plan):
    """All of them, at any depth, each before those inside it."""
    for step in plan:
        for _, actions in step:
            for action in actions:
                yield action
                if action[0] in SHAPES:
                    yield from actions_in(action[2])


def leaves(plan):
    return [action for action in actions_in(plan) if action[0] not in SHAPES]


def units_in(plan):
    """The names of the branches that log a result of their own: all but the calls of the guarded tool."""
    plans = [plan, *(action[2] for action in actions_in(plan) if action[0] in SHAPES)]
    branches = [branch for each in plans for step in each for branch in step]
    return [name for name, actions in branches if not any(action[0] == "pay" for action in actions)]


def draw_plan(rng, name, shared_kind, *, is_async):
    def leaf(operation):
        luck, kind = rng.random(), rng.choice(_EFFECTS)
        if luck < 0.07:
            return rng.choice(["ask", "ask", "sleep"]), operation, ""
        if luck < 0.3:
            return f"{shared_kind} business", f"shared {rng.randrange(2)}", ""
        if luck < 0.36:
            return kind, f"{operation} declined", rng.choice(["caught", "caught", ""])
        return kind, operation, rng.choice(_MANNERS)

    def inner_branch(name, shape, depth, *, quiet):
        if quiet or rng.random() < 0.2:
            return name, []
        if shape == "agent" and rng.random() < 0.6:
            return name, [("pay", f"{name}.0", "")]
        return name, [
            nest(f"{name}.0", depth + 1) if depth < 2 and rng.random() < 0.15 else leaf(f"{name}.0")
        ]

    def nest(name, depth):
        shape, plan = rng.choices(SHAPES, [4, 2, 2, 2])[0], []
        for step in range(rng.choice([1, 1, 1, 2] if shape in ("tool node", "agent") else [1, 2, 2, 3])):
            width = rng.choice([1, 1, 2, 2, 3] if shape == "tool node" else [1, 1, 1, 2])
            # A replay lets a new effect wait for the recorded ones beside it. The simulator runs a thread
            # pool's jobs in turn, so those would never come: of sync siblings, only one has an action.
            loud = range(width) if is_async else [rng.randrange(width)]
            plan.append(
                [inner_branch(f"{name}/{step}.{n}", shape, depth, quiet=n not in loud) for n in range(width)]
            )
        return shape, name, plan

    def branch(name):
        return name, [leaf(f"{name}.{n}") for n in range(rng.choice([1, 1, 2]))]

    plan = [
        [branch(f"{name}.{step}.{n}") for n in range(rng.choice([1] * 10 + [2, 3]))]
        for step in range(rng.choice([1, 1, 1, 1, 2, 2, 3]))
    ]
    if rng.random() < _NESTED_RUNS:
        where, actions = rng.choice(rng.choice(plan))
        index = rng.randrange(len(actions))
        actions[index] = nest(f"{where}.{index}", 1)
    return plan
