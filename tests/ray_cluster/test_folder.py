"""The folder that a command is typed in, which Ray uploads to the cluster under `uv run`."""

import sys

import pytest

from tests.support import KEEP_GPU, MIB

pytestmark = pytest.mark.xdist_group("ray-hold")


@pytest.fixture
def project(tmp_path):
    """Too large for Ray to upload, and with a subfolder."""
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "sub").mkdir()
    with open(tmp_path / "checkpoint", "wb") as sparse:
        sparse.truncate(600 * MIB)
    return tmp_path


def uv_run(cluster, folder, *argv, **options):
    """Ray looks only for an ancestor whose command line starts `uv run`, so a shell can be that."""
    if not (folder / "uv").exists():
        (folder / "uv").symlink_to("/bin/sh")
        (folder / "run").write_text('"$@"; exit $?')
    return cluster.spawn("env", "-C", folder, "./uv", "run", *argv, **options)


def test_the_commands_upload_nothing_under_uv_run(cluster, project):
    done = uv_run(cluster, project / "sub", *KEEP_GPU, "ray", "hold", "--name=exp")
    assert done.code == 0, done.err
    assert any(cluster.used())
    env = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "1"}  # meant for the user's own programs
    done = uv_run(cluster, project, *KEEP_GPU, "ray", "stop", "exp", env=env)
    assert done.code == 0, done.err
    assert not any(cluster.used())


def test_a_program_keeps_rays_upload_and_is_told_why_that_fails(cluster, project):
    program = "import keep_gpu; keep_gpu.ray.attach('exp')"
    done = uv_run(cluster, project, sys.executable, "-c", program)
    assert done.code == 1
    last = done.err.splitlines()[-1]
    assert "UnavailableError" in last
    assert "exceeds the maximum size" in last


def test_a_command_works_in_a_folder_that_has_been_deleted(cluster, tmp_path):
    script = 'cd "$0" && rmdir "$0" && exec "$@"'
    done = cluster.spawn("sh", "-c", script, tmp_path, *KEEP_GPU, "ray", "status", "--json")
    assert done.code == 0, done.err
    assert done.json == {"holds": []}
