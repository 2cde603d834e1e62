"""Simulated machines with one home, each with a real sshd, in namespaces of their own.

The laptop's network reaches these machines and nothing else.
"""

import os
import shlex
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

from tests.support import ALICE, BOB, KEEP_GPU, Box, need_gpusim, need_other_users, until

PASSWD = f"""root:x:0:0::/root:/bin/sh
sshd:x:60000:60000::/run/sshd:/usr/sbin/nologin
alice:x:{ALICE}:{ALICE}::{{home}}:/bin/bash
bob:x:{BOB}:{BOB}::/:/bin/sh
"""
# Each machine has a name and a boot of its own, and knows only these users.
BOOT = """
hostname {name}; mount -t tmpfs tmpfs /run; mkdir /run/sshd; ip link set lo up
mount --bind {folder}/passwd /etc/passwd; mount --bind boot_id /proc/sys/kernel/random/boot_id
echo booted; exec {command}
"""
SSHD_CONFIG = """
HostKey {folder}/host_key
PidFile none
StrictModes no
PasswordAuthentication no
KbdInteractiveAuthentication no
Banner {folder}/banner
SetEnv {variables}
"""
SSH_CONFIG = """
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
LogLevel INFO
KexAlgorithms curve25519-sha256
"""


def need_lab():
    need_gpusim()
    need_other_users()
    for program in ("ssh", "sshd", "ssh-keygen", "ip", "nsenter"):
        if not shutil.which(program):
            pytest.skip(f"a lab needs {program}")


class Machine(Box):
    """Commands run there as alice, unless they name another user."""

    def boot(self, name, lab, command):
        self.name = name
        (self.folder / "boot_id").write_text(f"{uuid.uuid4()}\n")
        script = BOOT.format(name=name, folder=lab.folder, command=command)
        self.init = super().spawn("unshare", "--net", "--uts", "--mount", "sh", "-ec", script)
        self.init.says("booted")

    def entering(self, user=0):
        return [
            "nsenter",
            f"-t{self.init.pid}",
            "-n",
            "-u",
            "-m",
            f"-w{self.folder}",
            f"-S{user}",
            f"-G{user}",
        ]

    def spawn(self, *argv, user=ALICE, env=None, **options):
        state = {} if user == ALICE else {"XDG_STATE_HOME": str(self.folder / str(user))}
        return super().spawn(*self.entering(user), *argv, env=state | (env or {}), **options)

    def ip(self, line):
        subprocess.run([*self.entering(), "ip", *line.split()], check=True)

    def sockets(self, folder):
        """The names of keep-gpu's sockets there, such as those below `hold/`."""
        table = Path(f"/proc/{self.init.pid}/net/unix").read_text(errors="replace")
        return {line.partition(f"/{folder}")[2] for line in table.splitlines()} - {""}


class Lab:
    def __init__(self, names=("gpu1", "gpu2", "gpu3"), gpus=2):
        self.folder = Path(tempfile.mkdtemp(prefix="keep-gpu-lab-"))
        self.folder.chmod(0o755)
        self.home, self.machines, self.laptop = self.folder / "home", {}, None
        try:
            self._build(names, gpus)
        except BaseException:
            self.close()
            raise

    def _build(self, names, gpus):
        self._make_home()
        self.laptop = self._machine(0)
        self.laptop.boot("laptop", self, "sleep infinity")
        for number, name in enumerate(names, 1):
            self._add(number, name, gpus)
        self.list_hosts(*names)
        for path in (self.home, *self.home.rglob("*")):
            os.chown(path, ALICE, ALICE)

    def _make_home(self):
        (self.folder / "passwd").write_text(PASSWD.format(home=self.home))
        (self.folder / "banner").write_text('Welcome! {"error": "only a banner"}\n')
        for folder in (".ssh", ".config/keep-gpu", "my bin"):
            (self.home / folder).mkdir(parents=True)
        for key in (self.folder / "host_key", self.home / ".ssh/id_ed25519"):
            subprocess.run(["ssh-keygen", "-qted25519", "-N", "", "-f", key], check=True)
        shutil.copy(self.home / ".ssh/id_ed25519.pub", self.home / ".ssh/authorized_keys")
        (self.home / ".ssh/config").write_text(SSH_CONFIG)
        (self.home / ".bashrc").write_text("echo Good morning; echo oops >&2; printf 'no newline'")
        self.install("my bin/keep-gpu", f'exec {shlex.join(KEEP_GPU)} "$@"')

    def install(self, path, script):
        (self.home / path).write_text(f"#!/bin/sh\n{script}\n")
        (self.home / path).chmod(0o755)

    def list_hosts(self, *lines):
        """A line that is only a name gets the path at which keep-gpu is installed."""
        lines = [line if " " in line else f"{line} ~/my bin/keep-gpu" for line in lines]
        (self.home / ".config/keep-gpu/hosts").write_text("\n".join(lines))

    def name(self, name, address, *more):
        with (self.home / ".ssh/config").open("a") as config:
            print(f"Host {name}", f"HostName {address}", *more, sep="\n", file=config)

    def _machine(self, gpus):
        machine = Machine.create(gpus, serial=len(self.machines))
        for name in ("XDG_STATE_HOME", "XDG_CONFIG_HOME"):
            del machine.env[name]
        machine.env["HOME"] = str(self.home)
        return machine

    def _add(self, number, name, gpus):
        self.machines[name] = machine = self._machine(gpus)
        wanted = {*machine.machine.env, "PYTHONPATH", "KEEP_GPU_NAMESPACE"} & machine.env.keys()
        variables = " ".join(f'"{each}={machine.env[each]}"' for each in wanted)
        config = machine.folder / "sshd_config"
        config.write_text(SSHD_CONFIG.format(folder=self.folder, variables=variables))
        machine.boot(name, self, f"{shutil.which('sshd')} -D -e -f {config}")
        self.laptop.ip(f"link add name {name} type veth peer name eth0 netns {machine.init.pid}")
        for side, device, address in ((self.laptop, name, 1), (machine, "eth0", 2)):
            side.ip(f"address add 10.0.{number}.{address}/24 dev {device}")
            side.ip(f"link set {device} up")
        self.name(name, f"10.0.{number}.2")
        machine.init.says("Server listening")

    def __getattr__(self, name):
        return self.machines[name]

    def link(self, name, up):
        """A cut link is silent: nothing is refused, and nothing arrives."""
        number = [*self.machines].index(name) + 1
        self.machines[name].ip(f"route {'del' if up else 'add'} blackhole 10.0.{number}.1/32")
        self.laptop.ip(f"route {'del' if up else 'add'} 10.0.{number}.2/32 dev lo")

    def holders(self):
        """The machines on which alice has a hold, queued or not."""
        return [
            name
            for name, machine in self.machines.items()
            if any(each.startswith(f"{ALICE}/") for each in machine.sockets("hold/"))
        ]

    def until_held_only_on(self, *names):
        until(lambda: self.holders() == list(names), what=self.holders)

    def close(self):
        for machine in filter(None, [self.laptop, *self.machines.values()]):
            machine.close()
            shutil.rmtree(machine.folder, ignore_errors=True)
        shutil.rmtree(self.folder, ignore_errors=True)
