"""The package as users get it, away from the checkout."""

import importlib.metadata
import re
import shlex
import shutil
import subprocess
import sys
import venv

import pytest
from packaging.requirements import Requirement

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
    assert (hold.code, "1 GiB held" in hold.err) == (0, True)


def _with_requirements(names):
    found = {}
    while names:
        package = importlib.metadata.distribution(names.pop())
        if found.setdefault(package.name, package) is package:
            required = map(Requirement, package.requires or ())
            names += [r.name for r in required if not r.marker or r.marker.evaluate({"extra": ""})]
    return found.values()


def test_the_light_install_works_on_nvidia_without_torch(box, tmp_path):
    page = (ROOT / "docs/install.md").read_text()
    words = shlex.split(re.search(r"pip install (nvidia-ml-py.*)", page)[1])
    names = [Requirement(word).name for word in words]
    (tmp_path / "keep_gpu").symlink_to(ROOT / "src/keep_gpu")
    for package in _with_requirements(names):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (tmp_path / top).symlink_to(package.locate_file(top))

    venv.create(bare := box.folder / "venv", symlinks=True)  # its child processes are bare too

    def light(*arguments):
        argv = [bare / "bin/python", "-m", "keep_gpu", *arguments]
        return box.spawn(*argv, env={"PYTHONPATH": str(tmp_path)})

    for line in ["--help", "start --name a", "status", "run --hold a true", "stop a", "doctor"]:
        assert (done := light(*line.split())).code == 0, done.err
    assert "PyTorch does not load" in done.out
    assert light("--engine", "torch").code == 69
    refused = light("serve", "--port", "0")
    assert (refused.code, "pip install prometheus-client" in refused.err) == (69, True)
