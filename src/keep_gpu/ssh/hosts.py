"""Which machines `--hosts` means, and where keep-gpu is on each."""

import itertools
import math
import os
import re
import shlex
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from keep_gpu.errors import SettingsError
from keep_gpu.system import files
from keep_gpu.system.processes import user_name

SYSTEM_FILE = Path("/etc/keep-gpu/hosts")

# A name goes into ssh's arguments, and from there into any ProxyCommand of the user's.
_USER, _NAME, _IPV6 = r"(\w[\w.@%+-]*@)?", r"\w[\w.%+/-]*", r"([0-9a-fA-F]*:){2}[\w:.%]*"
_DESTINATION = re.compile(
    rf"{_USER}({_NAME}|{_IPV6}|\[{_IPV6}\])|ssh://{_USER}({_NAME}|\[{_IPV6}\])(:\d+)?/?"
)
_RANGES = re.compile(r"\[(\d{1,4}(?:-\d{1,4})?(?:,\d{1,4}(?:-\d{1,4})?)*)\]")  # as Slurm's
_MOST_IN_A_RANGE = 1000
_COMMENT = re.compile(r"(^|\s)#.*")


class Host(NamedTuple):
    name: str  # as ssh takes it
    program: str = "keep-gpu"

    @property
    def is_this_machine(self) -> bool:
        user, _, name = self.name.rpartition("@")
        own = socket.gethostname().lower()
        is_own_name = name.lower() in ("localhost", own, own.partition(".")[0])
        return is_own_name and user in ("", user_name(os.getuid()))

    @property
    def quoted_program(self) -> str:
        """For the shell there, which alone knows what `~` is."""
        home, rest = ("~/", self.program[2:]) if self.program[:2] == "~/" else ("", self.program)
        return home + shlex.quote(rest)

    def command(self, *arguments: str) -> str:
        """What to type here to run keep-gpu there, on a terminal."""
        if self.is_this_machine:
            return shlex.join(["keep-gpu", *arguments])
        words = [self.quoted_program, *map(shlex.quote, arguments)]
        return shlex.join(["ssh", "-t", self.name, *words])


def named(text: str) -> list[Host]:
    """`all`, or names with commas between them. The hosts file has their paths in either case."""
    path = _hosts_file()
    listed = {host.name: host for host in parse(files.read_text(path), str(path))} if path else {}
    if text.strip().lower() != "all":
        words = re.findall(r"(?:\[[^]]*]|[^,\s])+", text)
        names = [name for word in words for name in _destinations("--hosts", word)]
        if not names:
            raise SettingsError("--hosts: give ssh destinations such as gpu1,gpu2, or all")
        return [listed.get(name, Host(name)) for name in dict.fromkeys(names)]
    if not listed:
        where = f"{path} names none" if path else f"there is no {_own_file()} or {SYSTEM_FILE}"
        raise SettingsError(f"--hosts all: {where}; write one ssh destination to a line there")
    return list(listed.values())


def _own_file() -> Path:
    return files.base_folder("XDG_CONFIG_HOME", "~/.config") / "keep-gpu/hosts"


def _hosts_file() -> Path | None:
    with suppress(SettingsError):  # a user without a home has none
        if os.path.lexists(_own_file()):
            return _own_file()
    return SYSTEM_FILE if os.path.lexists(SYSTEM_FILE) else None


def parse(text: str, source: str) -> list[Host]:
    """One to a line: its name, and optionally the path of keep-gpu there."""
    hosts: dict[str, Host] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not (words := _COMMENT.sub("", line).strip().split(maxsplit=1)):
            continue
        where = f"{source}, line {number}"
        for name in _destinations(where, words[0]):
            host = Host(name, *(_path(where, each) for each in words[1:]))
            if hosts.setdefault(name, host) != host:
                raise SettingsError(f"{where}: {name} is listed twice, with different paths")
    return list(hosts.values())


def _destinations(where: str, written: str) -> list[str]:
    """`gpu[01-03,7]` stands for four."""
    texts_and_ranges = enumerate(_RANGES.split(written))
    parts = [_numbers(each) if place % 2 else [each] for place, each in texts_and_ranges]
    if not 0 < math.prod(map(len, parts)) <= _MOST_IN_A_RANGE:
        raise SettingsError(f"{where}: {written!r} must name 1 to {_MOST_IN_A_RANGE:,} machines")
    names = ["".join(each) for each in itertools.product(*parts)]
    if not all(map(_DESTINATION.fullmatch, names)):
        has_number = re.fullmatch(rf"{_USER}{_NAME}:\d+", names[0])
        hint = f"; for a port, write ssh://{written}" if has_number else ", such as alice@gpu1"
        raise SettingsError(f"{where}: {written!r} is not an ssh destination{hint}")
    return names


def _numbers(ranges: str) -> list[str]:
    """None if a range runs backwards."""
    bounds = [(each.partition("-")[0], each.rpartition("-")[2]) for each in ranges.split(",")]
    spans = [[f"{n:0{len(low)}}" for n in range(int(low), int(high) + 1)] for low, high in bounds]
    return [number for span in spans for number in span] if all(spans) else []


def _path(where: str, written: str) -> str:
    path = written.strip("'\"").replace("$HOME/", "~/", 1)
    if "/" not in path or re.match(r"\w+=", path) or not path.isprintable():
        raise SettingsError(
            f"{where}: {written!r} is not a path; write one host to a line, and after it at most "
            "where keep-gpu is there, such as ~/venv/bin/keep-gpu"
        )
    return path
