"""The package as users get it, away from the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_command_holds_a_gpu(box, tmp_path, source):
    pytest.importorskip("hatchling")
    copy, target = tmp_path / "copy", tmp_path / "target"
    shutil.copytree(ROOT / "src", copy / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)

    def run(*argv):
        subprocess.run(argv, cwd=copy, check=True, capture_output=True)

    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation")  # by way of the sdist
        (requirement,) = copy.glob("dist/*.whl")
    else:
        run("git", "init")
        run("git", "add", ".")
        run("git", "-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-m", "t")
        requirement = f"git+{copy.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", target, requirement)
    shutil.rmtree(copy)

    env = {"PYTHONPATH": str(target)}
    where = box.spawn(sys.executable, "-c", "import keep_gpu; print(keep_gpu.__file__)", env=env)
    assert (where.code, where.out) == (0, f"{target}/keep_gpu/__init__.py\n")
    hold = box.spawn(target / "bin/keep-gpu", "--engine", "driver", "--for", "0.1s", env=env)
    assert (hold.code, "working, 1 GiB held" in hold.err) == (0, True)
