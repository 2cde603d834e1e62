"""Each machine's own ledger in a shared home, and `usage --hosts`."""

import pytest

from tests.support import ALICE, BOB, until


def record(machine, users):
    """Run `serve` there until it has seen these users at work."""
    jobs = [machine.job(user=user) for user in users]
    serving = machine.start("serve", "--port", "0").says("recording to")

    def has_them():
        done = machine.start("usage", "--json")
        return done.code == 0 and len(done.json["usage"]) == len(jobs)

    return serving, has_them


def uuids(machine):
    return [row["uuid"] for row in machine.run("usage", "--by", "gpu", "--json").json["usage"]]


@pytest.mark.long
def test_each_machine_has_its_own_ledger_and_usage_sums_them(lab):
    lab.gpu2.run("--for", "0.1s")
    old, has_them = record(lab.gpu2, [BOB])
    until(has_them)
    assert old.send(15).code == 0
    # Before 0.2.0, nothing beside a ledger said whose it is.
    (link,) = (path for path in lab.home.glob("**/keep-gpu/ledger*") if path.is_symlink())
    link.unlink()
    before = lab.gpu2.run("usage", "--json").json

    unsummed = lab.laptop.run("usage", "--hosts", "all", "--json").json
    assert unsummed["usage"] == before["usage"]
    assert "the same ledger as gpu1" in unsummed["hosts"][2]["error"]

    # The other machine is the first to run `serve` again, and must not take that ledger.
    first, first_has_them = record(lab.gpu1, [ALICE, BOB])
    second = lab.gpu2.start("serve", "--port", "0").says("recording to")
    until(first_has_them)
    assert (first.send(15).code, second.send(15).code) == (0, 0)
    for machine in (lab.gpu1, lab.gpu2):
        assert sorted(uuids(machine)) == sorted(machine.gpu(index)["uuid"] for index in (0, 1))
    reports = [machine.run("usage", "--json").json for machine in (lab.gpu1, lab.gpu2)]
    assert reports[1]["since"] == before["since"]
    assert lab.gpu1.spawn("hostname", "renamed", user=0).code == 0
    assert lab.gpu1.run("usage", "--json").json["usage"] == reports[0]["usage"]
    assert "hosts/gpu3/ledger.db" in lab.gpu3.run("usage", expect=69).err

    def used(report):
        return {row["user"]: row["used_seconds"] for row in report["usage"]}

    summed = lab.laptop.run("usage", "--hosts", "all", "--since", "7d", "--json").json
    ones, twos = map(used, reports)
    assert used(summed) == {"alice": ones["alice"], "bob": round(ones["bob"] + twos["bob"], 1)}
    capacity = sum(each["total"]["capacity_seconds"] for each in reports)
    free = sum(each["total"]["free_seconds"] for each in reports)
    assert summed["total"]["capacity_seconds"] == pytest.approx(capacity)
    assert summed["total"]["free_share"] == pytest.approx(free / capacity, abs=0.001)
    shown = lab.laptop.run("usage", "--hosts", "all")
    assert "sum of gpu1, gpu2.\n" in shown.err
    assert "gpu3 is missing: there is no ledger" in shown.err
    assert "of GPU time" in shown.out
    lab.laptop.run("usage", "--hosts", "gpu3", expect=69)
