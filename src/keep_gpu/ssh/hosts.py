"""Which machines `--hosts` means, and where keep-gpu is on each."""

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
_DESTINATION = re.compile(r"[\w\[][\w.@:/%+\[\]-]*")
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
        names = [_checked("--hosts", name) for name in re.split(r"[,\s]+", text) if name]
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
        host = Host(_checked(where, words[0]), *(_path(where, each) for each in words[1:]))
        if hosts.setdefault(host.name, host) != host:
            raise SettingsError(f"{where}: {host.name} is listed twice, with different paths")
    return list(hosts.values())


def _checked(where: str, name: str) -> str:
    if not _DESTINATION.fullmatch(name):
        raise SettingsError(f"{where}: {name!r} is not an ssh destination, such as alice@gpu1")
    return name


def _path(where: str, written: str) -> str:
    path = written.strip("'\"").replace("$HOME/", "~/", 1)
    if "/" not in path or not path.isprintable():
        raise SettingsError(
            f"{where}: {written!r} is not a path; write one host to a line, and after it at most "
            "where keep-gpu is there, such as ~/venv/bin/keep-gpu"
        )
    return path
