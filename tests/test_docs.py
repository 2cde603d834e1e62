"""The README's commands run, and the manual's links lead somewhere."""

import os
import re
import shlex
import signal
import sys

import pytest

from tests.support import KEEP_GPU, ROOT, until

README = (ROOT / "README.md").read_text()


def test_the_readmes_commands_run(box):
    (box.folder / "train.py").write_text("import sys; print('trained', *sys.argv[1:])")
    command = box.folder / ".venv/bin/keep-gpu"
    command.parent.mkdir(parents=True)
    command.write_text(f'#!/bin/sh\nexec {shlex.join(KEEP_GPU)} "$@"\n')
    command.chmod(0o755)
    path = f"{command.parent}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    box.env |= {"PATH": path, "SHELL": "/bin/sh"}
    said = []
    for line in re.findall(r"^\$ (.*)", README, re.MULTILINE):
        line = line.rpartition("pip install . && ")[2]  # test_install does that part
        if line.endswith("until Ctrl-C"):
            # Any free port, as the machine that runs the tests may have a `serve` of its own.
            running = box.spawn("sh", "-c", f"exec {line.replace(' serve', ' serve --port 0')}")
            running.says("Serving") if " serve" in line else running.reaches("holding")
            running.send(signal.SIGINT)
        else:
            running = box.spawn("sh", "-ec", line)
        assert running.code == 0, f"{line}\n{running.err}"
        said.append(running.out)
        if " stop " in line:  # the night's jobs may still be running here
            box.run("wait", "lr1", "lr2")
            until(lambda: not box.holds())
    assert "trained 2" in "".join(said)
    program = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]
    assert box.spawn(sys.executable, "-c", f"preprocess = print\n{program}").code == 0


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text())
    broken = []
    for path, anchor in links:
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((path, anchor))
    assert broken == []
