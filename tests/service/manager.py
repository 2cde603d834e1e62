"""A real systemd of the test's own, in namespaces, so that the host's is never touched."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import keep_gpu
from tests.support import until

NOBODY = 65534
SYSTEMD = "/lib/systemd/systemd"
PYTHON = f"/run/python/{Path(sys.executable).relative_to(sys.prefix)}"
USER_ENV = {"HOME": "/run/u", "XDG_RUNTIME_DIR": "/run/u"}
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]

# The test's folders appear under /run, where neither PrivateTmp nor a closed home hides them.
_PREPARE = """set -e
mount -t tmpfs -o mode=755 none /run
mkdir -p /run/box /run/python /run/source /run/gpusim /run/units /run/etc /run/work /run/u
mount --bind "$BOX" /run/box; mount --bind "$PREFIX" /run/python
mount --bind "$SOURCE" /run/source; mount --bind "$GPUSIM" /run/gpusim
for name in sysinit basic shutdown multi-user default; do
    printf '[Unit]\\nDefaultDependencies=no\\n' > /run/units/$name.target
done
cp -r /run/box/service.d /run/units/
mount -t overlay none -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/work /etc
mount -t tmpfs -o mode=755 none /etc/systemd/system
mount -t tmpfs none /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup
mount -t tmpfs -o mode=755 none /var; mkdir -m 1777 /var/tmp
"""
_SYSTEM = f"""
mount -t tmpfs -o mode=755 none /dev
for node in "null 1 3" "zero 1 5" "full 1 7" "random 1 8" "urandom 1 9" "tty 5 0"; do
    set -- $node; mknod -m 666 /dev/$1 c $2 $3
done
mount -t tmpfs none /tmp; mount --bind /proc/sys /proc/sys
for point in /proc/sys /sys /; do mount -o remount,bind,ro $point; done
exec setpriv --bounding-set -sys_time,-sys_module,-sys_boot env -i container=test \\
    SYSTEMD_UNIT_PATH=/etc/systemd/system:/run/units SYSTEMD_GENERATOR_PATH=/nonexistent \\
    {SYSTEMD} --system --unit=basic.target
"""
_USER = f"""
mkdir -p /run/systemd/system; chown -R {NOBODY} /run/u /sys/fs/cgroup
{shlex.join(AS_NOBODY)} env -i HOME=/run/u XDG_RUNTIME_DIR=/run/u \\
    SYSTEMD_UNIT_PATH=/run/u/.config/systemd/user:/run/units {SYSTEMD} --user --unit=basic.target &
wait
"""


def _cgroup_root():
    if os.geteuid() != 0:
        pytest.skip("optional: only root can start a private systemd")
    if not os.path.exists(SYSTEMD):
        pytest.skip("systemd is not installed")
    base = Path(sys.executable).resolve()
    if not all(folder.stat().st_mode & 0o001 for folder in base.parents):
        pytest.skip("other users cannot run this Python; use the distribution's")
    found = subprocess.run(["findmnt", "-nft", "cgroup2", "-o", "TARGET"], capture_output=True)
    root = found.stdout.decode().strip()
    namespaces = subprocess.run(["unshare", "-mpCniuf", "true"], capture_output=True)
    if not root or not os.access(root, os.W_OK) or namespaces.returncode:
        pytest.skip("this machine allows no private cgroups or namespaces")
    return Path(root)


class Manager:
    def __init__(self, box, system):
        self._box, self._system = box, system
        self._cgroup = _cgroup_root() / box.folder.name
        self.env = {
            "GPUSIM_STATE": "/run/box/gpusim.state",
            "LD_PRELOAD": "/run/gpusim/libgpusim.so",
            "LD_LIBRARY_PATH": "/run/gpusim",
            "PYTHONPATH": "/run/source",
        }
        (box.folder / "service.d").mkdir()
        (box.folder / "service.log").touch()
        (box.folder / "service.log").chmod(0o666)
        (box.folder / "service.d/test.conf").write_text(
            f"[Service]\nEnvironment={' '.join(f'{k}={v}' for k, v in self.env.items())}\n"
            "EnvironmentFile=-/run/box/environment\nStandardOutput=append:/run/box/service.log\n"
            "WatchdogSec=4\nRestartSec=0.1\nWatchdogSignal=KILL\n"
        )
        self._cgroup.mkdir()
        unshare = "unshare -mpCniu --kill-child --mount-proc"
        enter = f'echo $$ > {self._cgroup}/cgroup.procs; exec {unshare} sh -c "$0"'
        folders = {
            "BOX": str(box.folder),
            "PREFIX": sys.prefix,
            "SOURCE": str(Path(keep_gpu.__file__).parent.parent),
            "GPUSIM": str(Path(box.env["GPUSIM_LIBRARY"]).parent),
            "LD_PRELOAD": "",
        }
        script = _PREPARE + (_SYSTEM if system else _USER)
        self._outer = box.spawn("sh", "-c", enter, script, env=folders)
        children = Path(f"/proc/{self._outer.pid}/task/{self._outer.pid}/children")
        self._init = int(until(children.read_text, what=lambda: self._outer.err))
        ready = Path(f"/proc/{self._init}/root/run", "" if system else "u", "systemd/private")
        until(
            lambda: Path(f"/proc/{self._init}/root/run/units").exists() and ready.exists(),
            what=lambda: self._outer.err,
        )

    def path(self, inner):
        return Path(f"/proc/{self._init}/root{inner}")

    def run(self, *argv, expect=0, env=None):
        variables = self.env | ({} if self._system else USER_ENV) | (env or {})
        enter = ["nsenter", "-t", self._init, "-m", "-p", "-C", "-n", "-i", "-u"]
        inner = ["env", "-u", "XDG_CONFIG_HOME", *(f"{k}={v}" for k, v in variables.items()), *argv]
        done = self._box.spawn(
            *enter, *AS_NOBODY * (not self._system), *inner, env={"LD_PRELOAD": ""}
        )
        assert done.code == expect, done.err + (self._box.folder / "service.log").read_text()
        return done

    def keep_gpu(self, *arguments, **options):
        return self.run(PYTHON, "-m", "keep_gpu", *arguments, **options)

    def systemctl(self, *words, **options):
        return self.run("systemctl", "--system" if self._system else "--user", *words, **options)

    def show(self, name, unit="keep-gpu.service"):
        return self.systemctl("show", "--value", f"--property={name}", unit).out.strip()

    def close(self):
        os.kill(self._init, signal.SIGKILL)
        self._outer.popen.wait()
        until(lambda: "populated 0" in (self._cgroup / "cgroup.events").read_text())
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            os.rmdir(folder)


def need_analyze():
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
