"""The text of a service's unit and config files."""

import os
import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from keep_gpu.devices.amd.backend import MASKS

DEFAULT_NAME = "service"
MARK = "# Written by `keep-gpu service install`."

# The service must count GPUs, find its libraries and meet other holds as its installer does.
_CARRIED = (*MASKS, "CUDA_DEVICE_ORDER", "ROCM_PATH", "KEEP_GPU_NAMESPACE")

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

    @property
    def unit_name(self) -> str:
        suffix = "" if self.name == DEFAULT_NAME else f"-{self.name}"
        escaped = re.sub(rb"[^\w.:-]", lambda match: b"\\x%02x" % match[0][0], suffix.encode())
        return f"keep-gpu{escaped.decode()}.service"

    @property
    def _root(self) -> Path:
        home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        return Path("/etc" if self.system else home).absolute()

    @property
    def unit_path(self) -> Path:
        return self._root / "systemd" / ("system" if self.system else "user") / self.unit_name

    @property
    def config_path(self) -> Path:
        return self._root / "keep-gpu" / f"{self.name}.toml"


def unit_text(service: Service, user: str | None) -> str:
    """`user` is whom a system unit runs as."""
    arguments = ["-m", "keep_gpu", "service", "run", "--config", str(service.config_path)]
    # Variables are expanded in a command's arguments, but not in its program or in Environment=.
    command = [_quoted(sys.executable), *(_quoted(each.replace("$", "$$")) for each in arguments)]
    lines = [f"Environment={_quoted(f'{v}={os.environ[v]}')}" for v in _CARRIED if v in os.environ]
    if service.system:
        if helper := shutil.which("nvidia-modprobe", path="/usr/bin:/usr/sbin:/bin:/sbin"):
            lines.append("# After a cold boot: NoNewPrivileges= keeps the driver from doing this.")
            lines.append(f"ExecStartPre=-+{_quoted(helper)} -u -c 0")
        lines += [f"User={user}", *_HARDENING.splitlines()]
    extra = "".join(f"{line}\n" for line in lines)
    return f"""\
{MARK}
[Unit]
Description=keep-gpu hold {service.name}
# A driver that is late at boot is retried for as long as it takes.
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={" ".join(command)}
WorkingDirectory=/
TimeoutStartSec=300
WatchdogSec=30
# `keep-gpu stop` and expiry exit 0, and a bad config exits 2. Neither is restarted.
Restart=on-failure
RestartSec=5
RestartPreventExitStatus=2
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
