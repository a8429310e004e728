import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from onceward import telemetry
from onceward.archive.chunks import Incomplete
from onceward.dead_letters.records import Letter
from onceward.errors import NotFound, Refused
from onceward.storage import records
from onceward.storage.ports import KeyRange


def trail(office, letter):
    return [(it.action, it.by, it.why) for it in office.desk.show(letter).actions]


def refuse(office, data, message_id="m1"):
    """As the step function does."""
    attributes = {"onceward_reason": "bad start message", "onceward_message_id": message_id}
    office.app.backend.dead_letters.publish(data, attributes)
    return office.desk.list()[0].id


def start(**fields):
    return json.dumps({"graph": "orders", "input": {"order": "M"}, "thread_id": "M", **fields}).encode()


def test_a_dead_run_is_shown_and_retried_without_a_second_charge(open_office, store, world):
    office = open_office(store)
    letter = office.fail("A", {"amount": 5})
    shown = office.desk.show(letter)
    assert (shown.status, shown.kind, shown.thread_id) == ("open", "retries_exhausted", "A")
    assert [(effect.name, effect.state) for effect in shown.effects] == [("charge", "applied")]
    document = shown.document
    assert json.loads(document["original_task"]["input"]) == {"order": "A"}
    assert json.loads(document["last_checkpoint"]["values"]) == {"order": "A", "receipt": "receipt A"}
    assert [it["error"] for it in document["failure_history"]] == ["ConnectionError: the carrier is down"] * 2

    world.carrier_down = False
    for _ in range(2):
        assert office.desk.retry(letter, by="ana", why="it is back").how == "retried"
        office.work()
    assert office.app.get("A").status == "done" and world.charges == {"A": 1}
    assert trail(office, letter) == [("opened", "", ""), ("retried", "ana", "it is back")]
    assert office.desk.list() == [] and [it.id for it in office.desk.list("closed")] == [letter]


def test_an_old_letter_does_not_act_on_a_later_death(office):
    first = office.fail("A")
    office.desk.retry(first)
    office.work()
    second = office.app.get("A").dead_letter
    office.desk.retry(first)
    for act in (office.desk.dismiss, office.desk.roll_back):
        with pytest.raises(Refused, match="already retried"):
            act(first)
    assert office.app.get("A").dead_letter == second != first


def test_nor_does_one_whose_closing_is_still_on_its_way(office, monkeypatch):
    first = office.fail("A")
    monkeypatch.setattr(office.app.backend.dead_letters, "publish", lambda *_: None)
    office.app.retry("A")
    office.work()
    for act in (office.desk.retry, office.desk.dismiss, office.desk.roll_back):
        with pytest.raises(Refused, match="already dealt with"):
            act(first)
    assert office.app.get("A").status == "dead"


def test_closing_through_the_app_is_recorded(office):
    letter = office.fail("A")
    office.app.cancel("A")
    assert trail(office, letter) == [("opened", "", ""), ("cancelled", "", "")]


def test_of_two_operators_at_once_one_wins(office):
    def attempt(act, letter):
        try:
            return act(letter).how
        except Refused:
            return None

    for letter in [office.fail(f"A{n}") for n in range(5)]:
        with ThreadPoolExecutor() as pool:
            [won] = filter(None, pool.map(attempt, [office.desk.retry, office.desk.dismiss], [letter] * 2))
        shown = office.desk.show(letter)
        assert [it.action for it in shown.actions] == ["opened", won]
        assert office.app.get(shown.thread_id).status == {"retried": "running", "dismissed": "cancelled"}[won]


def test_retry_with_corrected_state(office, world):
    world.carrier_down = False
    letter = office.fail("A", cause="bad address")
    with pytest.raises(Refused, match="no key 'caus'"):
        office.desk.retry(letter, values={"caus": ""})
    with pytest.raises(Refused, match="nowhere"):
        office.desk.retry(letter, values={"cause": ""}, as_node="nowhere")
    for _ in range(2):
        office.desk.retry(letter, values={"cause": ""})
    with pytest.raises(Refused, match="another request"):
        office.desk.retry(letter, values={"cause": "other"})
    office.work()
    assert office.app.get("A").values["shipped"] and world.charges == {"A": 1}


@pytest.mark.parametrize(
    ("verdict", "result", "charges"), [("applied", "by hand", 1), ("not_applied", None, 2)]
)
def test_an_effect_in_doubt_must_be_settled_first(office, world, verdict, result, charges):
    world.bank_silent, world.carrier_down = True, False
    letter = office.fail("A")
    assert office.desk.show(letter).kind == "effect_in_doubt"
    for act in (office.desk.dismiss, office.desk.roll_back, lambda it: office.desk.retry(it, values={})):
        with pytest.raises(Refused, match="first settle effect"):
            act(letter)
    world.bank_silent = False
    for _ in range(2):
        assert office.desk.settle(letter, verdict, result=result, by="ana").status == "open"
    office.desk.retry(letter, by="bo")
    office.work()
    assert office.app.get("A").values["receipt"] == (result or "receipt A") and world.charges["A"] == charges
    assert trail(office, letter)[1:] == [("settled", "ana", ""), ("retried", "bo", "")]


def test_a_second_result_for_a_settled_effect_is_refused(office, world):
    world.bank_silent = True
    letter = office.fail("A")
    effect = office.desk.show(letter).effects[0].id
    office.desk.settle(letter, "applied", result=1, effect_id=effect)
    with pytest.raises(Refused, match="another result"):
        office.desk.settle(letter, "applied", result=2, effect_id=effect)


def test_the_letter_of_a_cancelled_run_leaves_the_next_run_alone(office, world):
    world.bank_silent = True
    office.fail("A")
    letter = office.app.cancel("A").dead_letter
    world.bank_silent = False
    later = office.fail("A", no_card=True)  # it must die before the charge, which would wait for the first
    for act in (office.desk.retry, office.desk.dismiss, office.desk.roll_back):
        with pytest.raises(Refused):
            act(letter)
    for _ in range(2):
        assert office.desk.settle(letter, "not_applied").how == "settled"
    assert [it.id for it in office.desk.list()] == [later] == [office.app.get("A").dead_letter]


def test_settling_a_cancelled_runs_effect_lets_the_next_run_go_on(office, world):
    world.bank_silent = True
    office.fail("A")
    letter = office.app.cancel("A").dead_letter
    world.bank_silent = world.carrier_down = False
    assert office.fail("A") is None and world.charges == {"A": 1}
    office.desk.settle(letter, "not_applied")
    office.after(600)
    office.work()
    assert (office.app.get("A").status, world.charges) == ("done", {"A": 2})


def test_roll_back_undoes_once(office, world):
    letter = office.fail("A")
    for _ in range(2):
        assert office.desk.roll_back(letter).how == "rolled_back"
        office.work()
    assert office.app.get("A").rolled_back and world.refunds == {"A": 1}


def test_a_roll_back_that_was_given_up_does_not_read_as_done(office, world):
    world.no_refunds = True
    office.desk.roll_back(office.fail("A"))
    office.work()
    office.desk.dismiss(office.app.get("A").dead_letter)
    run = office.app.get("A")
    assert (run.status, run.rolled_back) == ("cancelled", False)


def test_dismissing_lets_the_queued_run_go_on(office, world):
    letter = office.fail("A")
    office.app.submit("orders", {"order": "A2"}, thread_id="A")
    world.carrier_down = False
    for _ in range(2):
        assert office.desk.dismiss(letter).how == "dismissed"
    office.work()
    assert office.app.get("A").status == "done"


def test_an_incident_is_retried_at_its_rate(open_office, store, world):
    office = open_office(store)
    letters = [office.fail(f"A{n}") for n in range(4)]
    other = office.fail("B", cause="another cause")
    incident = office.desk.show(letters[0]).incident
    page = office.desk.list(incident=incident, limit=3)
    page += office.desk.list(incident=incident, after=page[-1])
    assert [it.id for it in page] == letters[::-1]
    world.carrier_down = False
    assert office.desk.retry_incident(incident, rate=0.5, before=page[2].created_at).done == 2
    assert office.desk.retry_incident(incident, rate=0.5).done == 2  # these queue behind the first two
    assert office.desk.retry_incident(incident).done == 0
    for done in range(1, 5):
        office.work()
        assert len(office.app.runs("done")) == done
        office.clock.at += 2
    assert set(world.charges.values()) == {1} and [it.id for it in office.desk.list()] == [other]


def test_dismissing_an_incident_keeps_what_is_in_doubt(office, world):
    world.bank_silent = True
    settled, doubtful = office.fail("A"), office.fail("B")
    office.desk.settle(settled, "not_applied")
    outcome = office.desk.dismiss_incident(office.desk.incidents()[0].id)
    assert (outcome.done, list(outcome.refused)) == (1, [doubtful])


def test_a_refused_message_is_kept_whole_and_retried_corrected(office, world):
    world.carrier_down = False
    data = start(padding="é" * 600_000)
    letter = refuse(office, data)
    assert refuse(office, data) == letter and office.desk.show(letter).message == data
    with pytest.raises(Refused, match="padding"):
        office.desk.retry(letter)
    with pytest.raises(NotFound):
        office.desk.retry(letter, message=start(request_id="r", graph="unknown"))
    for _ in range(2):
        assert office.desk.retry(letter, message=start(request_id="r")).how == "retried"
    with pytest.raises(Refused, match="another request"):
        office.desk.retry(letter, message=start(request_id="other"))
    office.work()
    assert [run.status for run in office.app.runs()] == ["done"] and office.desk.show(letter).message == data


def test_a_message_retry_that_died_halfway_is_finished_by_the_next(office, monkeypatch):
    letter, submit = refuse(office, b"\xff not JSON"), office.app.submit

    def dying(*arguments, **options):
        submit(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(office.app, "submit", dying)
        office.desk.retry(letter, message=start(request_id="r"))
    with pytest.raises(Refused, match="under way"):
        office.desk.dismiss(letter)
    with pytest.raises(Refused):
        office.desk.retry(letter, message=start(request_id="other"))
    assert office.desk.retry(letter).run_id == office.app.get("M").run_id and len(office.app.runs()) == 1


def test_a_message_for_a_thread_whose_archive_is_lost_can_still_be_dismissed(office, world):
    world.carrier_down = False
    office.fail("M")
    office.app.archive(0)
    (office.app.settings.home / "archive.db").unlink()
    letter = refuse(office, start(request_id="r"))
    refuse(office, start(request_id="other", thread_id="N"), "m2")
    with pytest.raises(Incomplete):
        office.desk.retry(letter)
    outcome = office.desk.retry_incident(office.desk.show(letter).incident)
    assert (outcome.done, list(outcome.refused)) == (1, [letter])
    assert office.desk.dismiss(letter).how == "dismissed"


def test_a_message_is_erased_with_the_thread_that_it_first_named(office):
    in_config = refuse(office, start(thread_id=None, config={"configurable": {"thread_id": "M"}}))
    moved = refuse(office, start(), "m2")
    office.desk.retry(moved, message=start(request_id="r", thread_id="N"))
    office.app.delete("M")
    assert (
        office.app.backend.store.read([KeyRange.under(f"dl/{in_config}"), KeyRange.under(f"dl/{moved}")])
        == []
    )


def test_a_document_is_erased_long_after_the_store_dropped_its_letter(open_office, monkeypatch):
    collection = mock.Mock()
    monkeypatch.setattr("onceward.backends.google.firestore.Collection", lambda *_: collection)
    office = open_office(firestore_database="projects/p/databases/d")
    letter, store = office.fail("A"), office.app.backend.store
    office.desk.dismiss(letter)
    office.after(31 * 86400)
    assert collection.put.called and len(store.read([KeyRange.under(f"dl/{letter}")])) == 1
    office.app.delete("A")
    collection.delete.assert_called_once_with(letter)
    assert store.read([KeyRange.under(f"dl/{letter}")]) == []


def test_deleting_a_thread_erases_its_letters_and_messages(office):
    letter, message, kept = office.fail("M"), refuse(office, start()), office.fail("B")
    office.desk.dismiss(letter)
    office.app.delete("M")
    assert (
        office.app.backend.store.read([KeyRange.under(f"dl/{letter}"), KeyRange.under(f"dl/{message}")]) == []
    )
    assert [it.id for it in office.desk.list() + office.desk.list("closed")] == [kept]


def test_the_sweep_measures_the_queue_and_drops_only_what_is_long_closed(office, monkeypatch):
    gauges = {}
    monkeypatch.setattr(telemetry, "gauge", lambda name, value, **_: gauges.update({name: value}))
    closed, kept = office.fail("A"), office.fail("B")
    office.desk.dismiss(closed)
    office.after(29 * 86400)
    assert office.desk.count("closed") == gauges["dead_letter_queue_size"] == 1
    assert gauges["onceward_oldest_dead_letter_seconds"] == pytest.approx(29 * 86400, abs=1)
    office.after(2 * 86400)
    assert records.read(office.app.backend.store, f"dl/{closed}", "letter", Letter) == (None, 0)
    assert office.desk.show(kept).status == "open"


@pytest.mark.parametrize("name", ["", "nope", "a/b", "\0", "\ud800", "x" * 10_000])
def test_an_unknown_id_is_not_found(office, name):
    for act in (office.desk.show, office.desk.retry, office.desk.dismiss, office.desk.retry_incident):
        with pytest.raises(NotFound):
            act(name)
