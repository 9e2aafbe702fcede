"""Claims and handoffs on three real, connected daemons."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from swb.machine.scratch import wait_until
from swb.protocol.errors import Conflict, Forbidden, InvalidArgument, NotFound, Unregistered
from tests.features.claims.conftest import listed, sessions, wait_listed
from tests.repos.repositories import make_repo


def holders(claims):
    return [claim["holder"] for claim in claims]


def test_sixteen_sessions_race_a_hundred_times_and_each_round_has_one_winner(trio):
    racers = sessions(*(trio * 6)[:16])
    with ThreadPoolExecutor(len(racers)) as pool:
        for _ in range(100):
            answers = list(pool.map(lambda racer: racer.take("RACE-1"), racers))
            won = [
                (r, a) for r, a in zip(racers, answers, strict=True) if a["outcome"] != "refused"
            ]
            ((winner, grant),) = won
            assert grant["certainty"] == "confirmed"
            assert all(holders(a["held_by"]) == [winner.id] for a in answers if a is not grant)
            winner("release", claim_id=grant["claim_id"])


def test_an_ordinary_claim_lists_overlaps_and_their_holders_are_told_once(trio, tmp_path):
    (a,) = sessions(trio[0], cwd=str(make_repo(tmp_path / "a", "git@example.com:acme/shop.git")))
    (b,) = sessions(trio[1], cwd=str(make_repo(tmp_path / "b", "https://example.com/acme/shop")))
    assert a.take("src/auth/**")["subject"] == "shop:src/auth/**"
    answer = b.claim("shop:src/**/*.py", note="renaming User")
    assert (answer["outcome"], holders(answer["overlaps"])) == ("recorded", [a.id])
    assert b.label in a.hears("renaming User")
    assert b.claim("src/**/*.py")["outcome"] == "renewed"
    assert a.take("src/auth/**")["outcome"] == "renewed"
    assert (len(a.mail()), b.mail()) == (1, [])
    peers = trio[1].call("peers", project="shop")["peers"]
    assert {peer["agent_id"]: peer["claims"] for peer in peers}[a.id] == ["shop:src/auth/**"]


def test_any_claim_refuses_an_exclusive_one_whatever_its_letter_case(trio, ticket):
    a, b = sessions(*trio[:2])
    a.claim(ticket.lower())
    assert holders(b.take(ticket)["held_by"]) == [a.id]
    assert listed(trio[1], ticket, all=True) == [(a.id, "active")]


def test_claiming_again_renews_upgrades_and_never_downgrades(trio, ticket):
    (a,) = sessions(trio[0])
    first = a.claim(ticket, note="why")
    lease = datetime.fromisoformat(first["expires_at"]) - datetime.now(UTC)
    assert timedelta(hours=3.9) < lease <= timedelta(hours=4)
    answers = [a.take(ticket, lease_hours=24), a.claim(ticket), a.take(ticket)]
    for answer in answers:
        assert (answer["outcome"], answer["claim_id"]) == ("renewed", first["claim_id"])
        assert (answer["exclusive"], answer["certainty"]) == (True, "confirmed")
        assert datetime.fromisoformat(answer["expires_at"]) > datetime.now(UTC) + lease * 5
    assert [claim["note"] for claim in a("claims", subject=ticket, all=True)["claims"]] == ["why"]


def test_a_refused_upgrade_keeps_the_ordinary_claim(trio, ticket):
    a, b = sessions(*trio[:2])
    a.claim(ticket)
    b.claim(ticket)
    assert a.take(ticket)["outcome"] == "refused"
    assert (a.id, "active") in listed(trio[0], ticket)


def test_one_session_racing_itself_gets_one_claim(trio, ticket):
    (a,) = sessions(trio[0])
    with ThreadPoolExecutor(8) as pool:
        assert len({answer["claim_id"] for answer in pool.map(a.take, [ticket] * 8)}) == 1


def test_a_clean_end_releases_at_once(trio, ticket):
    a, b = sessions(*trio[:2])
    a.take(ticket)
    a("end")
    assert b.take(ticket)["certainty"] == "confirmed"
    assert sorted(listed(trio[1], ticket, all=True)) == sorted(
        [(a.id, "released"), (b.id, "active")]
    )
    with pytest.raises(Unregistered):
        a.claim(ticket)


def test_a_lease_runs_out_and_a_later_claim_is_a_new_one(trio, ticket):
    (a,) = sessions(trio[0])
    first = a.take(ticket, lease_hours=0.0001)
    a.hears("lapsed")
    wait_listed(trio, ticket, [(a.id, "lapsed")], all=True)
    again = a.take(ticket)
    assert again["outcome"] == "recorded"
    assert again["claim_id"] != first["claim_id"]


def test_only_the_holder_releases_and_only_the_operator_forces(trio, ticket):
    a, b = sessions(*trio[:2])
    claim_id = a.take(ticket)["claim_id"]
    for force in (False, True):
        with pytest.raises(Forbidden):
            b("release", claim_id=claim_id, force=force)
    assert trio[2].call("release", me="operator", claim_id=ticket, force=True)["state"] == "forced"
    assert "operator@charlie" in a.hears("forced the release")
    assert a("release", claim_id=claim_id)["state"] == "forced"
    assert b.take(ticket)["certainty"] == "confirmed"


@pytest.mark.parametrize(
    ("operation", "fields", "error"),
    [
        ("claim", {}, InvalidArgument),
        ("claim", {"subject": "x", "lease_hours": 25}, InvalidArgument),
        ("claim", {"subject": "x", "lease_hours": 0}, InvalidArgument),
        ("claim", {"subject": "api:" + "{a,b}" * 50}, InvalidArgument),
        ("claim", {"handoff_id": "0" * 26}, NotFound),
        ("release", {}, InvalidArgument),
        ("release", {"claim_id": "0" * 26}, NotFound),
        ("handoff", {"claim_id": "NONE-1", "to": "operator"}, NotFound),
    ],
)
def test_bad_requests_store_nothing(trio, operation, fields, error):
    (a,) = sessions(trio[0])
    with pytest.raises(error):
        a(operation, **fields)
    assert a("claims", holder=a.id, all=True)["claims"] == []


def test_a_long_list_comes_in_pages(trio):
    (a,) = sessions(trio[0])
    made = [a.claim(f"page-{letter}")["claim_id"] for letter in "abc"]
    first = a("claims", holder=a.id, limit=2)
    rest = a("claims", holder=a.id, limit=2, cursor=first["next_cursor"])
    assert [claim["claim_id"] for claim in first["claims"] + rest["claims"]] == made[::-1]
    assert "next_cursor" not in rest


def test_a_clean_end_releases_more_claims_than_fit_in_one_write(trio):
    (a,) = sessions(trio[0])
    for number in range(250):
        a.claim(f"many:{number}")
    a("end")
    wait_listed(trio, "many:**", [])


@pytest.mark.parametrize("receiver_host", [0, 1])
def test_accepting_moves_claim_and_note_while_a_third_session_keeps_trying(
    trio, ticket, receiver_host
):
    giver, receiver, third = sessions(trio[0], trio[receiver_host], trio[2])
    claim_id = giver.take(ticket)["claim_id"]
    with ThreadPoolExecutor(1) as pool:
        tries = pool.submit(lambda: {third.take(ticket)["outcome"] for _ in range(30)})
        offer = giver("handoff", claim_id=claim_id, to=receiver.label, note="tests remain")
        assert offer["handoff_id"] in receiver.hears("tests remain")
        with pytest.raises(Forbidden):
            third("claim", handoff_id=offer["handoff_id"])
        for _retry in range(2):
            taken = receiver("claim", handoff_id=offer["handoff_id"])
            assert (taken["outcome"], taken["claim_id"]) == ("recorded", claim_id)
            assert (taken["note"], taken["certainty"]) == ("tests remain", "confirmed")
        assert tries.result() == {"refused"}
    giver.hears("was accepted")
    assert len(receiver.mail()) == 1
    wait_listed(trio, ticket, [(receiver.id, "active")])
    with pytest.raises(Conflict):
        giver("release", handoff_id=offer["handoff_id"])


def test_an_offer_can_be_declined_withdrawn_or_overtaken(trio, ticket):
    giver, receiver = sessions(*trio[:2])
    giver.take(ticket)

    def offer(note=""):
        return giver("handoff", claim_id=ticket, to=receiver.name, note=note)["handoff_id"]

    declined = offer()
    assert [h["handoff_id"] for h in giver("claims", subject=ticket)["handoffs"]] == [declined]
    assert receiver("release", handoff_id=declined, note="too busy")["state"] == "declined"
    giver.hears("was declined: too busy")
    withdrawn = offer()
    assert giver("release", handoff_id=withdrawn)["state"] == "withdrawn"
    receiver.hears("was withdrawn")
    replaced, cancelled = offer("one"), offer("two")
    giver("release", claim_id=ticket)
    receiver.hears("the claim ended first")
    for handoff_id in (declined, withdrawn, replaced, cancelled):
        assert receiver("claim", handoff_id=handoff_id)["outcome"] == "refused"


def test_a_race_between_accepting_and_withdrawing_has_one_result_everywhere(trio):
    giver, receiver = sessions(*trio[:2])

    def withdraw(handoff_id, delay):
        for _ in range(delay):
            giver("heartbeat")
        try:
            return giver("release", handoff_id=handoff_id)["state"]
        except Conflict:
            return "too late"

    with ThreadPoolExecutor(2) as pool:
        for number in range(20):
            ticket = f"TUG-{number}"
            giver.take(ticket)
            handoff_id = giver("handoff", claim_id=ticket, to=receiver.id)["handoff_id"]
            accepting = pool.submit(receiver, "claim", handoff_id=handoff_id)
            results = (withdraw(handoff_id, number), accepting.result()["outcome"])
            owner = {("withdrawn", "refused"): giver, ("too late", "recorded"): receiver}[results]
            wait_listed(trio, ticket, [(owner.id, "active")])


def test_overlapping_exclusive_claims_of_one_session_cannot_be_parted(trio):
    giver, receiver = sessions(*trio[:2])
    giver.take("parted:src/**")
    handoff_id = giver("handoff", claim_id="parted:src/**", to=receiver.id)["handoff_id"]
    giver.take("parted:src/a.py")
    assert receiver("claim", handoff_id=handoff_id)["outcome"] == "refused"
    with pytest.raises(Conflict, match="must first release"):
        giver("handoff", claim_id="parted:src/a.py", to=receiver.id)


def test_an_offer_ends_with_its_receiver(trio, ticket):
    giver, receiver = sessions(*trio[:2])
    giver.claim(ticket)
    giver("handoff", claim_id=ticket, to=receiver.id)
    receiver("end")
    giver.hears("has ended")
    wait_until(lambda: not giver("claims", subject=ticket)["handoffs"])
    assert listed(trio[0], ticket) == [(giver.id, "active")]
