"""Write a service's unit and its config, and have systemd start it or remove it."""

import logging
import os
import pwd
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from keep_gpu.config import Values, settings_from
from keep_gpu.errors import KeepGPUError, NotPermittedError, SettingsError, UnavailableError
from keep_gpu.gpus.amd.rocm_masks import MASKS
from keep_gpu.gpus.detect import find_backend
from keep_gpu.hold.launch import candidates
from keep_gpu.ledger.locations import SYSTEM_FOLDER
from keep_gpu.machine import limits
from keep_gpu.options import HoldSettings
from keep_gpu.system import files
from keep_gpu.system.processes import user_name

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

log = logging.getLogger(__name__)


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


def _quoted(word: str) -> str:
    if re.fullmatch(r"[\w@+=:,./-]+", word, re.ASCII):
        return word
    escaped = re.sub(rb'[^ -~]|["\\]', lambda match: b"\\x%02x" % match[0][0], os.fsencode(word))
    return f'"{escaped.decode().replace("%", "%%")}"'


def account(run_as: str | None) -> pwd.struct_passwd:
    """Whom a system unit runs as: the person who installs it, so that the hold is theirs."""
    name = run_as or (os.environ.get("SUDO_USER") if os.geteuid() == 0 else None)
    try:
        if name is None or name.isdecimal():
            return pwd.getpwuid(int(name or os.getuid()))
        return pwd.getpwnam(name)
    except (KeyError, ValueError, OverflowError):
        raise SettingsError(f"there is no user {name or os.getuid()!r} to run as") from None


def login(owner: pwd.struct_passwd) -> str:
    """For User=, where anything but a plain name would need escaping."""
    return owner.pw_name if re.fullmatch(r"[A-Za-z_][\w.-]*", owner.pw_name) else str(owner.pw_uid)


def settings_for_service(values: Values) -> HoldSettings:
    if not values.keys() & {"gpus", "count"}:
        raise SettingsError(
            "a service needs --gpus or --count, or it would take the whole machine at every boot"
        )
    return settings_from(values)


def install(service: Service, values: Values, run_as: str | None) -> None:
    """Check the settings against this machine, then write, enable and start."""
    settings = settings_for_service(values)
    if service.config_path == limits.SYSTEM_FILE:
        raise SettingsError(f"{limits.SYSTEM_FILE} is for the admin's limits; give another --name")
    with suppress(UnavailableError):  # the service itself waits for a driver
        candidates(settings, find_backend(settings.simulate))
    owner = account(run_as) if service.system else None
    _check_installable(service)
    if owner and files.exists(service.unit_path):
        present = re.search(r"^User=(.*)$", service.unit_path.read_text(), re.MULTILINE)
        if present and present[1] != login(owner):
            raise SettingsError(f"{service.unit_name} is {present[1]}'s; give yours a --name")
    _check_systemd(service)
    # A notify command may hold a secret, so the config is its owner's alone.
    text = tomli_w.dumps(values | {"name": service.name})
    _write(service.config_path, f"{MARK} Edit it, then restart the service.\n{text}", 0o600, owner)
    _start(service, unit_text(service, login(owner) if owner else None))


def install_server(service: Service, text: str, ledger: Path) -> None:
    """Write, enable and start the unit of `serve`, which has no config file."""
    _check_installable(service)
    if service.system and ledger.parent != SYSTEM_FOLDER and not ledger.parent.is_dir():
        raise SettingsError(
            f"--ledger: there is no folder {ledger.parent}; make it, writable by the service's user"
        )
    _check_systemd(service)
    _start(service, text)


def _check_installable(service: Service) -> None:
    _check_permitted(service)
    for path in service.paths:
        if os.path.lexists(path) and not _is_ours(path):
            way_out = "" if service.serves else ", or give a --name"
            raise SettingsError(f"{path} was not written by keep-gpu; move it{way_out}")
    _check_kind(service)


def _check_kind(service: Service) -> None:
    """A hold that is named `serve` has the same unit name as the server."""
    path = service.unit_path
    line = f"\nDescription={_SERVE_DESCRIPTION}\n"
    if _is_ours(path) and (line in path.read_text(errors="replace")) != service.serves:
        what, flag = ("a hold", "--name serve") if service.serves else ("the page", "--serve")
        raise SettingsError(
            f"{service.unit_name} is {what}; `keep-gpu service uninstall {flag}` removes it"
        )


def _check_systemd(service: Service) -> None:
    _systemctl(service, "show", "--property=Version", failure=UnavailableError)
    if service.system and Path(sys.executable).is_relative_to("/tmp"):
        log.warning("%s is under /tmp, which the service will not see", sys.executable)


def _start(service: Service, unit: str) -> None:
    _write(service.unit_path, unit, 0o644)
    _systemctl(service, "daemon-reload")
    _systemctl(service, "enable", service.unit_name)
    try:
        _systemctl(service, "restart", service.unit_name)
    except KeepGPUError:
        scope = "" if service.system else " --user"
        raise KeepGPUError(
            f"{service.unit_name} is installed but has not started; "
            f"`journalctl{scope} -u {service.unit_name}` says why"
        ) from None


def uninstall(service: Service) -> list[Path]:
    """Stop the service, and return the files that were removed."""
    _check_permitted(service)
    _check_kind(service)
    present = [path for path in service.paths if os.path.lexists(path)]
    ours = [path for path in present if _is_ours(path)]
    if not ours:
        why = "was not written by keep-gpu" if present else "does not exist"
        raise SettingsError(f"nothing to uninstall: {(present or [service.unit_path])[0]} {why}")
    if service.unit_path in ours:
        _systemctl(service, "disable", "--now", service.unit_name)
        with suppress(KeepGPUError):  # it refuses if the unit had not failed
            _systemctl(service, "reset-failed", service.unit_name)
    for path in present:
        if path in ours:
            with _file_errors(path):
                path.unlink()
        else:
            log.warning("left %s, which was not written by keep-gpu", path)
    with suppress(OSError):
        service.config_path.parent.rmdir()
    _systemctl(service, "daemon-reload")
    return ours


def lingers() -> bool:
    """Whether this user's services run at boot and after logout."""
    return files.exists(Path("/var/lib/systemd/linger", user_name(os.getuid())))


def _check_permitted(service: Service) -> None:
    if service.system and os.geteuid() != 0:
        raise NotPermittedError("a system service needs root; use sudo, or --user")


def _is_ours(path: Path) -> bool:
    try:
        return not path.is_symlink() and MARK.encode() in path.read_bytes()[:200]
    except OSError:
        return False


@contextmanager
def _file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = NotPermittedError if isinstance(error, PermissionError) else KeepGPUError
        raise kind(f"cannot change {path}: {error.strerror}") from None


def _write(path: Path, text: str, mode: int, owner: pwd.struct_passwd | None = None) -> None:
    with _file_errors(path):
        if not files.exists(path.parent):
            path.parent.mkdir(parents=True)
            path.parent.chmod(0o755)  # whatever the umask, the service's user must get in
        files.write_atomically(path, text, mode, owner and (owner.pw_uid, owner.pw_gid))


def _systemctl(service: Service, *words: str, failure: type[KeepGPUError] = KeepGPUError) -> None:
    command = ["systemctl", "--system" if service.system else "--user", *words]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise UnavailableError(f"cannot run systemctl: {error.strerror}") from None
    if done.returncode:
        said = done.stderr.strip().partition("\n")[0]
        raise failure(f"`{' '.join(command)}` failed: {said}")
