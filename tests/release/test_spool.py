"""Jobs that 0.2.0 left in its spool run once after `rerun --unfinished`, as they were submitted."""

import pytest

from tests.release.restore import restore_state

JOBS = ["running", "next", "later", "alone"]  # the last waited for the machine, not for the hold

pytestmark = pytest.mark.parametrize("same_boot", [True, False], ids=["same boot", "earlier boot"])


def resume(box, same_boot):
    """What the jobs have noted: name, argument, folder, $SEED, umask, nice value and file limit."""
    restore_state(box, "51f8d42/sweep", same_boot)
    (box.folder / "go").touch()
    box.run("rerun", "--unfinished")
    box.run("wait", *JOBS, "--timeout", "100")
    assert box.run("rerun", "--unfinished", "--json").json["jobs"] == []
    assert box.holds() == {}
    runs = [line.split("|") for line in (box.folder / "runs").read_text().splitlines()]
    return sorted(runs, key=lambda run: JOBS.index(run[0]))


def test_each_runs_once_with_its_arguments_folder_environment_and_umask(box, same_boot):
    assert [run[:5] for run in resume(box, same_boot)] == [
        [name, "two words", f"{box.folder}/project", str(seed), "0027"]
        for seed, name in enumerate(JOBS)
    ]


def test_each_keeps_its_nice_value_and_limits(box, same_boot):
    assert [run[5:] for run in resume(box, same_boot)] == [["7", "200"]] * len(JOBS)
