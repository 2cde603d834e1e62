"""The text of a service's unit and config files."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from keep_gpu.devices.amd.masks import MASKS
from keep_gpu.ledger.locations import SYSTEM_FOLDER
from keep_gpu.system import files

DEFAULT_NAME = "service"
SERVE_NAME = "serve"
MARK = "# Written by `keep-gpu service install`."

# The service must count GPUs, find its libraries and meet other holds as its installer does.
_CARRIED = (
    *MASKS,
    "CUDA_DEVICE_ORDER",
    "CUDA_MPS_PIPE_DIRECTORY",
    "HSA_OVERRIDE_GFX_VERSION",
    "LD_LIBRARY_PATH",
    "ROCM_PATH",
    "KEEP_GPU_LIMITS",
    "KEEP_GPU_NAMESPACE",
)

_SERVE_DESCRIPTION = "keep-gpu page, metrics and ledger"

# Left out on purpose: PrivateDevices, DevicePolicy and ProtectClock hide GPUs; ProcSubset hides
# the driver's files; ProtectProc and PrivateUsers hide who is on a GPU; PrivateNetwork hides the
# sockets of other holds; MemoryDenyWriteExecute breaks compiled kernels.
_HARDENING = """\
NoNewPrivileges=yes
CapabilityBoundingSet=
ProtectSystem=strict
ProtectHome=read-only
PrivateTmp=yes
ProtectKernelTunables=yes
ProtectKernelModules=yes
ProtectKernelLogs=yes
ProtectControlGroups=yes
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
LockPersonality=yes
SystemCallArchitectures=native
"""


@dataclass(frozen=True)
class Service:
    name: str  # of its hold
    system: bool
    serves: bool = False  # it runs `keep-gpu serve`, and not a hold

    @property
    def unit_name(self) -> str:
        suffix = "" if self.name == DEFAULT_NAME else f"-{self.name}"
        escaped = re.sub(rb"[^\w.:-]", lambda match: b"\\x%02x" % match[0][0], suffix.encode())
        return f"keep-gpu{escaped.decode()}.service"

    @property
    def _root(self) -> Path:
        return Path("/etc") if self.system else files.base_folder("XDG_CONFIG_HOME", "~/.config")

    @property
    def unit_path(self) -> Path:
        return self._root / "systemd" / ("system" if self.system else "user") / self.unit_name

    @property
    def config_path(self) -> Path:
        return self._root / "keep-gpu" / f"{self.name}.toml"

    @property
    def paths(self) -> tuple[Path, ...]:
        return (self.unit_path,) if self.serves else (self.unit_path, self.config_path)


def unit_text(service: Service, user: str | None) -> str:
    """A hold's unit. `user` is whom a system unit runs as."""
    arguments = ["service", "run", "--config", str(service.config_path)]
    exits = "Not restarted: `keep-gpu stop` and expiry (0), a bad config (2), a limit (77)."
    return _unit(service, user, f"keep-gpu hold {service.name}", arguments, exits)


def serve_unit_text(service: Service, user: str | None, flags: Sequence[str], ledger: Path) -> str:
    """The unit of `keep-gpu serve`, which has its options in the command and no config file."""
    lines = []
    # systemd gives a state directory and all that is in it to our user, so it must be our own.
    if service.system and ledger.parent == SYSTEM_FOLDER:
        lines.append(f"StateDirectory={SYSTEM_FOLDER.name}")
    elif service.system:
        lines.append(f"ReadWritePaths={_quoted(str(ledger.parent))}")
    exits = "A bad option exits 2, and is not restarted."
    return _unit(service, user, _SERVE_DESCRIPTION, ["serve", *flags], exits, lines)


def is_serve_unit(text: str) -> bool:
    return f"\nDescription={_SERVE_DESCRIPTION}\n" in text


def _unit(
    service: Service,
    user: str | None,
    description: str,
    arguments: Sequence[str],
    exits: str,
    own_lines: Sequence[str] = (),
) -> str:
    # Variables are expanded in a command's arguments, but not in its program or in Environment=.
    words = [sys.executable, "-m", "keep_gpu", *(each.replace("$", "$$") for each in arguments)]
    lines = [f"Environment={_quoted(f'{v}={os.environ[v]}')}" for v in _CARRIED if v in os.environ]
    if service.system:
        if helper := shutil.which("nvidia-modprobe", path="/usr/bin:/usr/sbin:/bin:/sbin"):
            lines.append("# After a cold boot: NoNewPrivileges= keeps the driver from doing this.")
            lines.append(f"ExecStartPre=-+{_quoted(helper)} -u -c 0")
        lines += [f"User={user}", *_HARDENING.splitlines()]
    extra = "".join(f"{line}\n" for line in (*lines, *own_lines))
    return f"""\
{MARK}
[Unit]
Description={description}
# A driver that is late at boot is retried for as long as it takes.
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={" ".join(map(_quoted, words))}
WorkingDirectory=/
TimeoutStartSec=300
WatchdogSec=30
# {exits}
Restart=on-failure
RestartSec=5
RestartPreventExitStatus=2 77
{extra}
[Install]
WantedBy={"multi-user" if service.system else "default"}.target
"""


def config_text(values: Mapping[str, object]) -> str:
    return f"{MARK} Edit it, then restart the service.\n{tomli_w.dumps(values)}"


def _quoted(word: str) -> str:
    if re.fullmatch(r"[\w@+=:,./-]+", word, re.ASCII):
        return word
    escaped = re.sub(rb'[^ -~]|["\\]', lambda match: b"\\x%02x" % match[0][0], os.fsencode(word))
    return f'"{escaped.decode().replace("%", "%%")}"'
