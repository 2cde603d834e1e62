"""How to log in to a machine without harming the user's own logins, above all at a jump host.

By default, sshd drops some logins once ten are under way, and shuts an address out after three
with a refused key.
"""

import re
import shlex
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

TIMEOUT_SECONDS = 15  # to log in and answer. On ROCm, that includes loading torch

_MOST_UNDER_WAY = 6

_OPTIONS = (
    "BatchMode=yes",
    "ClearAllForwardings=yes",  # they would clash with those of the user's own session
    f"ConnectTimeout={TIMEOUT_SECONDS + 1}",  # should we be killed meanwhile
    "ControlMaster=no",  # the user's later sessions would end with ours. One that exists is used
    "RemoteCommand=none",
    "ServerAliveInterval=10",  # so that ssh ends by itself if we are killed on a dead link
)


class Door:
    """What logins pass through: some jump hosts, a ProxyCommand, or a machine's own sshd."""

    def __init__(self) -> None:
        self.refusal: str | None = None  # of the user's key, which is then never offered again
        self._turns, self._is_tried = threading.Semaphore(1), False

    @contextmanager
    def turn(self) -> Iterator[None]:
        """The first login goes alone, to find out whether the key is taken."""
        with self._turns:
            yield
            if not self._is_tried:
                self._is_tried = True
                self._turns.release(_MOST_UNDER_WAY - 1)


_doors: dict[str, Door] = {}


class Route:
    def __init__(self, destination: str) -> None:
        config = _config_for(destination)
        jumps = config["proxyjump"].split(",") if "proxyjump" in config else []
        self.argv = [*_ssh(jumps), "-T", "--", destination]
        self.own_door = _doors.setdefault(f"to {destination}", Door())
        proxy = config.get("proxyjump") or config.get("proxycommand")
        self.first_door = _doors.setdefault(proxy, Door()) if proxy else self.own_door


def _config_for(destination: str) -> dict[str, str]:
    with suppress(OSError, subprocess.TimeoutExpired):  # the login itself will say what is wrong
        shown = subprocess.run(
            ["ssh", "-G", "--", destination],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
        return dict(line.partition(" ")[::2] for line in shown.stdout.splitlines())
    return {}


def _ssh(jumps: Sequence[str]) -> list[str]:
    """ProxyJump would hand none of our options on, so each jump is spelt out."""
    argv = ["ssh", *(f"-o{each}" for each in _OPTIONS)]
    if jumps:
        further = [word.replace("%", "%%") for word in _ssh(jumps[:-1])]
        proxy = [*further, "-W", "[%h]:%p", *_as_arguments(jumps[-1])]
        argv.append(f"-oProxyCommand={shlex.join(proxy)}")
    return argv


def _as_arguments(jump: str) -> list[str]:
    """ProxyJump takes `[user@]host[:port]`, and ssh's command line does not."""
    found = re.fullmatch(r"(.*@)?(?:\[(.*)]|([^:]*))(?::(\d+))?", jump)
    if not found or jump.startswith("ssh://"):
        return [jump]
    user, address, name, port = found.groups("")
    return [*(["-p", port] if port else []), user + address + name]
