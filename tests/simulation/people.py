"""The operators. During the storm they meddle; at all times they deal with the events that are published."""

from contextlib import suppress

from onceward.errors import NotFound, Refused
from onceward.runs import views


def meddle(world, app, thread_id):
    """Steer a thread at a random moment, whatever it is doing."""
    verb = world.rng.choice(["cancel", "cancel", "retry", "resume", "roll_back", "roll_back"])
    with suppress(Refused, NotFound):
        if verb == "resume":
            answer(app, thread_id)
        else:
            getattr(app, verb)(thread_id)
        world.counts[f"operator's {verb}"] += 1


def answer(app, thread_id):
    with suppress(Refused):
        if questions := app.get(thread_id).interrupts:
            app.resume(thread_id, {question.id: _answer_to(question.value) for question in questions})


def _answer_to(question):
    if isinstance(question, str):
        return f"yes to {question}"
    return {"decisions": [{"type": "approve"}] * len(question["action_requests"])}


def settle(world, app, event, stormy):
    """Say truly what became of the dead letter's effects. Returns the next verb, or "wait"."""
    try:
        return _settle(world, app, event, stormy)
    except Refused as refusal:
        if "its run is running" not in str(refusal):
            raise
        return "wait"  # it was retried meanwhile, or another of its batches was answered


def _settle(world, app, event, stormy):
    thread_id, run_id, receiver = event["thread_id"], event["run_id"], world.receiver
    run = views.find(app.thread(thread_id), run_id)
    if not run.dead_letter_open or run.dead_letter_id != event["id"]:
        return None
    effects = [effect for effect in app.effects(thread_id, run_id) if effect.step == run.steps]
    if any(receiver.under_way[effect.arguments["operation"]] for effect in effects):
        return "wait"  # nobody can say yet
    failure = views.failure_of(run)
    for effect in effects:
        happened, receipt = effect.state == "applied", effect.result
        if effect.state in ("sending", "unknown"):
            world.counts[f"settled by a person: {effect.name.split()[0]}"] += 1
            receipt = effect.arguments.get("result") or receiver.live.get(effect.arguments["operation"])
            happened = receipt in receiver.undone if effect.name.startswith("undo") else receipt is not None
        elif not run.finished:
            continue
        verdict = "applied" if happened else "not_applied"
        app.settle(thread_id, verdict, result=receipt, effect_id=effect.id, run_id=run_id)
    if run.finished:
        return None
    if failure["kind"] == "replay_diverged":
        (effect,) = (each for each in app.effects(thread_id) if each.id == failure["details"]["effect"])
        world.require(world.drifts(effect.arguments["operation"]), "diverged", failure["message"])
        if effect.state == "applied":
            app.settle(thread_id, "keep", effect_id=effect.id)
    world.require(failure["kind"] in _EXPECTED, "error", failure["message"] + failure["traceback"])
    if failure["message"] == "NotApplied: declined":
        return world.rng.choice(["roll_back", "roll_back", "cancel"])
    return "roll_back" if stormy and world.rng.random() < 0.2 else "retry"


_EXPECTED = {"effect_in_doubt", "replay_diverged", "crashed", "not_applied", "retries_exhausted"}
