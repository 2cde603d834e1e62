"""The manual's examples run, its commands and flags exist, and its links lead somewhere."""

import functools
import os
import re
import shlex
import signal
import subprocess
import sys
from pkgutil import resolve_name
from typing import NamedTuple

import pytest

from tests.support import KEEP_GPU, ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]
TASK_PAGES = [
    README,
    *sorted(p for p in ROOT.glob("docs/*.md") if p.stem not in ("development", "performance")),
]

# A block below `<!-- not run: needs WHAT -->` cannot run on a box. These suites cover its subject.
COVERED_BY = {
    "Docker": "tests/jobs/test_containers.py",
    "pip": "tests/test_install.py",
    "root": "tests/test_install.py tests/release tests/service tests/sharing/test_ends.py",
    "systemd": "tests/service",
    "ssh": "tests/lab",
    "mail or the network": "tests/working/test_job_events.py",
    "nginx": "tests/web/test_proxy.py",
    "Prometheus": "tests/web/test_metrics.py",
    "Ray": "tests/ray_cluster",
    "RunPod": "tests/runpod",
}
# What would act beyond the box, if somebody forgot that comment.
BEYOND_THE_BOX = r"\b(sudo|pip|ssh|curl|mail|systemctl|loginctl|service|ray|runpod)\b|--host"


class Block(NamedTuple):
    needs: str
    language: str
    text: str


def blocks(page):
    pattern = r"^(?:<!-- not run: needs ([^\n]*) -->\n)?```(\w+)\n(.*?)^```"
    return [Block(*found) for found in re.findall(pattern, page.read_text(), re.M | re.S)]


def examples(page):
    return [
        block
        for block in blocks(page)
        if not block.needs and block.language in ("console", "python", "toml")
    ]


def page_id(page):
    return str(page.relative_to(ROOT))


def furnish(box):
    """Give the box what the examples take for granted."""
    (box.folder / "train.py").write_text("import sys; print('trained', *sys.argv[1:])")
    command = box.folder / ".venv/bin/keep-gpu"
    command.parent.mkdir(parents=True)
    command.write_text(f'#!/bin/sh\nexec {shlex.join(KEEP_GPU)} "$@"\n')
    command.chmod(0o755)
    path = f"{command.parent}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    box.env |= {"PATH": path, "SHELL": "/bin/sh"}


def script(text):
    """What is typed in a console block. Lines at a hold's prompt become its shell's input."""
    text = re.sub(r"\n((?:\[\w+\] \$ .*\n)+)", r" <<'END'\n\1$ END\n", text)
    typed = "\n".join(re.findall(r"^(?:\[\w+\] )?\$ (.*)", text, re.M))
    return typed.rpartition("pip install . && ")[2]  # test_install does that part


def run_console(box, text):
    """Run a block in one shell, but for a command that lasts until Ctrl-C. Return the output."""
    said = ""
    for part in filter(str.strip, re.split(r"(.*# .*until Ctrl-C)", script(text))):
        assert not re.search(BEYOND_THE_BOX, part)
        if part.endswith("until Ctrl-C"):
            # Any free port, as the machine that runs the tests may have a `serve` of its own.
            running = box.spawn("sh", "-c", f"exec {part.replace(' serve', ' serve --port 0')}")
            running.says("http://") if " serve" in part else running.reaches("holding")
            running.send(signal.SIGINT)
        else:
            running = box.spawn("sh", "-exc", part)
        assert running.code == 0, running.err
        said += running.out
    return said


@pytest.mark.parametrize("page", list(filter(examples, TASK_PAGES)), ids=page_id)
def test_a_pages_examples_run_in_order(make_box, page):
    box = make_box(4, amd=page.stem == "rocm")
    furnish(box)
    said = ""
    for _, language, text in examples(page):
        if language == "console":
            said += run_console(box, text)
        elif language == "python":
            assert not re.search(BEYOND_THE_BOX, text)
            furnish(own := make_box())  # each program stands alone
            program = own.spawn(sys.executable, "-c", f"preprocess = train = print\n{text}")
            assert program.code == 0, f"{text}\n{program.err}"
            said += program.out
        else:
            assert text.startswith("# /etc/keep-gpu/limits.toml")
            (limits := box.folder / "limits.toml").write_text(text)
            box.env["KEEP_GPU_LIMITS"] = str(limits)
    if "train.py" in "".join(block.text for block in examples(page)):
        assert "trained" in said or "completed" in said


def test_each_reason_for_not_running_a_block_names_its_suites():
    assert {block.needs for page in PAGES for block in blocks(page)} - {""} == set(COVERED_BY)
    suites = " ".join(COVERED_BY.values()).split()
    assert [suite for suite in suites if not (ROOT / suite).exists()] == []


def typed_commands(typed):
    """What follows `keep-gpu` in each command of a script, without the job's part."""
    found = re.findall(r"(?:^|do |\$\(|bin/|-t \w+ )keep-gpu ([^#;|)>\n]*)", typed, re.M)
    found += re.findall(r'command -v keep-gpu\)" (.*)', typed)
    return [each.partition(" -- ")[0] for each in found]


def commands(page):
    """The arguments of each keep-gpu command, in a console block or in a sentence."""
    typed = "\n".join(script(block.text) for block in blocks(page) if block.language == "console")
    quoted = re.findall(r"`keep-gpu ([^`]*)`", page.read_text())
    return [each.partition(" -- ")[0].split() for each in typed_commands(typed) + quoted]


def command_in(words):
    depth = 2 if words[0] in ("service", "ray", "runpod") else 1
    return [word for word in words[:depth] if re.fullmatch(r"[a-z][a-z-]*", word)]


def not_run(page):
    """But for those of nginx and Prometheus, whose suites give them to the real programs."""
    return [block for block in blocks(page) if block.needs not in ("", "nginx", "Prometheus")]


@pytest.mark.parametrize("page", list(filter(not_run, PAGES)), ids=page_id)
def test_a_block_that_is_not_run_parses(make_box, page):
    box = make_box(0)
    for _, language, text in not_run(page):
        if language == "console":
            subprocess.run(["sh", "-n"], input=script(text), text=True, check=True)
            for line in typed_commands(re.sub(r"(?m)^sudo (ln|rm) .*", "", script(text))):
                command = command_in(words := shlex.split(line))
                # The whole line is parsed before help is shown, and then nothing runs.
                box.run(*command, "--help", *words[len(command) :])
        elif language == "python":
            compile(text, page.name, "exec")
            for name in re.findall(r"\bkeep_gpu\.[\w.]+", text):
                if name.startswith("keep_gpu.ray"):
                    pytest.importorskip("ray")
                assert callable(resolve_name(name))
        else:
            assert language == "toml"
            (box.folder / "config.toml").write_text(text)
            box.run("service", "print", "--gpus", "0", "--config", "config.toml")


def test_every_command_and_flag_exists(make_box):
    box = make_box(0)

    @functools.cache
    def help_of(*command):
        return box.run(*command, "--help").out

    unknown = []
    for page in PAGES:
        for words in commands(page):
            command = command_in(words)
            known = re.findall(r"(?<![\w-])--?[a-z][a-z-]*", help_of(*command))
            flags = [word for word in words if re.fullmatch(r"--?[a-z][a-z-]*", word)]
            unknown += [(page_id(page), *command, flag) for flag in flags if flag not in known]
    assert unknown == []


def links(page):
    """Each link within the repository, as its file and its anchor."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_somewhere(page):
    broken = [
        (target, anchor)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_page_is_in_a_table_of_contents():
    listed = links(README) + links(ROOT / "docs/reference/README.md")
    assert set(PAGES) - {target for target, _ in listed} == {README}
