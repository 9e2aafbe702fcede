"""Granting powers, on real daemons."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from swb.catalog import OPERATIONS
from swb.machine import backup
from swb.machine.scratch import SWB, wait_linked, wait_until
from swb.protocol.errors import Forbidden, InvalidArgument
from tests.protocol.test_secret_check import HARNESS

PERSON = {"pid": os.getpid()}
ALL = ["watch", "answer", "run"]


def allowed_on(host, seen_from=None):
    rows = (seen_from or host).call("hosts")["hosts"]
    return next(row.get("allows", {}) for row in rows if row["name"] == host.name)


def join_as_own(inviter, joiner):
    invitation = inviter.call("invite", mine=True, caller=PERSON)
    return invitation, joiner.call("join", code=invitation["code"], caller=PERSON)


def test_a_grant_is_one_way_shown_everywhere_and_audited(trio):
    alpha, bravo, charlie = trio
    assert [allowed_on(host) for host in trio] == [{}, {}, {}]
    given = json.loads(alpha.swb("allow", "Bravo", "--only", "Run, watch").stdout)
    assert given == {"grants": [{"host": "bravo", "on": "alpha", "powers": ["watch", "run"]}]}
    wait_until(lambda: allowed_on(alpha, seen_from=charlie) == {"bravo": ["watch", "run"]})
    wait_until(lambda: bravo.call("allow", list=True) == given)
    assert allowed_on(bravo) == {}
    assert alpha.call("allow", host="bravo", caller=PERSON)["grants"][0]["powers"] == ALL
    assert alpha.call("disallow", host="bravo") == {"grants": []}
    audit = charlie.state_dir / "audit.jsonl"
    wait_until(lambda: audit.read_text().count('"host":"alpha","kind":"power.granted"') == 3)


def test_mistakes_are_explained(trio):
    for fields, said in [
        ({"host": "bravo", "only": ["rum"]}, "no power 'rum'.* 'run'"),
        ({"host": "bravo", "only": [","]}, "Choose from"),
        ({"host": "alpha"}, "alpha is this host"),
        ({"host": "bravo", "list": True}, "either"),
        ({}, "either"),
    ]:
        with pytest.raises(InvalidArgument, match=said):
            trio[0].call("allow", caller=PERSON, **fields)


def test_only_a_person_grants(trio):
    alpha, bravo, _ = trio
    code = bravo.call("invite", mine=True, caller=PERSON)["code"]
    session = PERSON | {"env": {"SWB_AGENT_ID": alpha.register("agent")}}
    granting = {"allow": {"host": "bravo"}, "invite": {"mine": True}, "join": {"code": code}}
    for name, fields in granting.items():
        assert not (OPERATIONS[name].mcp or OPERATIONS[name].page)
        for caller in (None, session, PERSON | {"space": "a container"}):
            with pytest.raises(Forbidden, match="Only a person"):
                alpha.call(name, caller=caller, **fields)
    shell = [sys.executable, "-c", HARNESS, "claude", "1", *SWB, "allow", "bravo"]
    done = subprocess.run(shell, env=alpha.env, capture_output=True, text=True)
    assert done.returncode == 3 and "Only a person" in done.stderr
    assert allowed_on(alpha) == allowed_on(bravo) == {}


def test_a_code_whose_start_was_changed_is_refused(trio):
    alpha, bravo, _ = trio
    mine = alpha.call("invite", mine=True, caller=PERSON)["code"]
    plain = alpha.call("invite")["code"]
    for code in (mine.replace("-mine-", ""), plain.replace("swb1", "swb1-mine-")):
        with pytest.raises(Forbidden, match="was changed"):
            bravo.call("join", code=code, caller=PERSON)
    assert allowed_on(alpha) == allowed_on(bravo) == {}


def test_an_invite_with_mine_ties_all_of_one_owners_hosts_and_no_others(mesh):
    server, desktop, phone = (mesh.add(name) for name in ("server", "desktop", "phone"))
    server.launch(), desktop.launch(), phone.launch()
    laptop, colleague = mesh.joined("laptop", "colleague")
    laptop.call("allow", host="colleague", caller=PERSON)  # All powers, yet not an own host.
    join_as_own(laptop, server.start())
    server.stop()
    invitation, joined = join_as_own(laptop, desktop.start())
    assert "run any command as you on laptop, server" in invitation["warning"]
    assert "can run any command here as you" in joined["warning"]
    assert allowed_on(desktop) == {"laptop": ALL, "server": ALL}
    server.start()
    wait_until(lambda: allowed_on(server) == {"desktop": ALL, "laptop": ALL})

    join_as_own(colleague, phone.start())
    desktop.call("disallow", host="server")
    join_as_own(laptop, server)
    wait_until(lambda: allowed_on(phone, seen_from=laptop) == {"colleague": ALL})
    assert allowed_on(laptop).keys() == {"colleague", "desktop", "server"}
    assert allowed_on(desktop) == {"laptop": ALL}


@pytest.mark.long
def test_no_restore_brings_a_grant_back(mesh):
    host, revoked, removed = mesh.joined("host", "revoked", "removed")
    for other in (revoked, removed):
        host.call("allow", host=other.name, caller=PERSON)
    database, grants = host.state_dir / "swb.db", host.state_dir / "grants.json"
    backup.copy(database, old_database := mesh.folder / "old.db")
    old_grants = shutil.copy(grants, mesh.folder)
    host.call("disallow", host="revoked")
    host.call("host_remove", name="removed")
    assert allowed_on(host) == {}
    wait_until(lambda: len(revoked.call("hosts")["hosts"]) == 2)

    def restore():
        host.stop()
        for path in host.state_dir.glob("swb.db*"):
            path.unlink()
        backup.restore(str(old_database), database, None)

    revoked.stop(), removed.stop()
    restore()
    assert allowed_on(host.start()) == {}

    restore()
    shutil.copy(old_grants, grants)
    wait_linked(revoked.start(), host.start())
    wait_until(lambda: allowed_on(host) == {})
