import sys

import pytest

from tests.release.source import RELEASES, release_source


def environment_of(box, release):
    """The `env` that makes a process in the box run this release."""
    if not (source := release_source(RELEASES[release])):
        pytest.skip(f"optional: the git history lacks the release {RELEASES[release][:7]}")
    env = {"PYTHONPATH": ":".join(filter(None, [str(source), box.env.get("PYTHONPATH")]))}
    # An installed copy that won the import would have the current code tested against itself.
    where = box.spawn(sys.executable, "-c", "import keep_gpu; print(keep_gpu.__file__)", env=env)
    assert (where.code, where.out) == (0, f"{source}/keep_gpu/__init__.py\n")
    return env


@pytest.fixture
def released(box):
    """The `env` of the first release."""
    return environment_of(box, "first")
