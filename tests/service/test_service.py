import os
import pwd
import signal
import subprocess
from pathlib import Path

import pytest
import typer

from keep_gpu.cli.service_commands import service_command
from tests.service.manager import AS_NOBODY, NOBODY, PYTHON, Manager, need_analyze
from tests.support import GIB, holds_about, until


@pytest.fixture
def start_manager(box):
    managers = []

    def start(system):
        managers.append(Manager(box, system))
        return managers[-1]

    yield start
    for manager in managers:
        manager.close()


def contained(box):
    """Should a guard fail, the developer's own files and systemd must be out of reach."""
    return {"XDG_CONFIG_HOME": str(box.folder / "config"), "PATH": str(box.folder)}


def test_a_system_service_from_install_to_uninstall(box, start_manager):
    systemd, nobody = start_manager(system=True), pwd.getpwuid(NOBODY).pw_name
    note = 'a "quoted" 100% $HOME\\ note\n'
    options = ["--gpus", "1", "--vram", "20GiB", "--note", note, "--settle", "0.1"]
    systemd.keep_gpu("service", "install", *options, env={"SUDO_USER": nobody})
    assert holds_about(box.used()[1], 20 * GIB)
    assert systemd.show("UnitFileState") == "enabled"
    assert systemd.show("StatusText") == "GPU 1: 20 GiB held"
    (hold,) = systemd.keep_gpu("status", "--json").json["holds"]
    assert (hold["name"], hold["user"], hold["note"]) == ("service", nobody, note)
    assert f"is {nobody}'s" in systemd.keep_gpu("service", "install", "--gpus", "0", expect=2).err

    pinged = systemd.show("WatchdogTimestampMonotonic")
    until(lambda: systemd.show("WatchdogTimestampMonotonic") != pinged)
    systemd.systemctl("kill", "--signal=STOP", "keep-gpu")
    until(lambda: (systemd.show("NRestarts"), systemd.show("SubState")) == ("1", "running"))

    config = systemd.path("/etc/keep-gpu/service.toml")
    config.write_text(config.read_text().replace("20GiB", "30GiB"))
    systemd.systemctl("restart", "keep-gpu")
    until(lambda: holds_about(box.used()[1], 30 * GIB))  # queued counts as started

    systemd.keep_gpu("stop", "service")
    until(lambda: systemd.show("SubState") == "dead")
    assert (systemd.show("Result"), box.used()) == ("success", [0, 0])

    good = config.read_text()
    for bad in (good + "vrm = 1\n", good.replace("30GiB", "300GiB")):
        config.write_text(bad)
        systemd.systemctl("start", "keep-gpu", expect=1)
        assert (systemd.show("SubState"), systemd.show("ExecMainStatus")) == ("failed", "2")

    systemd.keep_gpu("service", "uninstall")
    assert not config.parent.exists()
    assert not list(systemd.path("/etc/systemd/system").rglob("keep-gpu*"))


def test_a_user_service_waits_for_a_late_driver_and_an_occupied_gpu(box, start_manager):
    systemd, unit = start_manager(system=False), r"keep-gpu-a\x40b.service"
    occupant = systemd.keep_gpu(
        "start", "--gpus", "0", env={"XDG_STATE_HOME": "/run/u"}
    ).out.strip()
    options = ["--name", "a@b", "--gpus", "0", "--settle", "0.1", "--for", "1s"]
    assert "Lingering is off" in systemd.keep_gpu("service", "install", *options).err
    assert systemd.show("StatusText", unit).startswith("waiting: need 1, 0 free; GPU 0: ")

    (box.folder / "environment").write_text("GPUSIM_STATE=/absent\n")
    systemd.systemctl("restart", unit, expect=1)
    until(lambda: int(systemd.show("NRestarts", unit)) > 6)  # past the usual start limit
    (box.folder / "environment").unlink()
    systemd.keep_gpu("stop", occupant)
    until(lambda: systemd.show("SubState", unit) == "dead")
    assert systemd.show("Result", unit) == "success"
    assert "released: its time is up" in (box.folder / "service.log").read_text()


FETCH = """import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", 8765)
connection.request(*sys.argv[1:])
print(connection.getresponse().read().decode())"""


def test_the_page_as_a_system_service(box, start_manager):
    systemd, unit = start_manager(system=True), "keep-gpu-serve.service"
    systemd.run("ip", "link", "set", "lo", "up")  # of the manager's own network
    assert "service install --serve" in systemd.keep_gpu("usage", expect=69).err
    systemd.keep_gpu("service", "install", "--serve", "--run-as", "daemon")
    systemd.keep_gpu("service", "install", "--gpus", "1", "--run-as", NOBODY)
    assert systemd.show("UnitFileState", unit) == "enabled"
    until(lambda: systemd.run(PYTHON, "-c", FETCH, "GET", "/api/snapshot").json["holds"])
    assert "read-only" in systemd.run(PYTHON, "-c", FETCH, "POST", "/api/holds").json["error"]
    assert "token" not in (box.folder / "service.log").read_text()

    pinged = systemd.show("WatchdogTimestampMonotonic", unit)
    until(lambda: systemd.show("WatchdogTimestampMonotonic", unit) != pinged)
    clash = systemd.keep_gpu("service", "install", "--name", "serve", "--gpus", "0", expect=2)
    assert "is the page" in clash.err
    systemd.keep_gpu("service", "uninstall", "--serve")
    assert not list(systemd.path("/etc/systemd/system").rglob("keep-gpu-serve*"))
    assert systemd.show("SubState") == "running"  # holds never need it
    (row,) = systemd.run(*AS_NOBODY, PYTHON, "-m", "keep_gpu", "usage", "--json").json["usage"]
    assert (row["user"], row["idle_seconds"] > 0) == (pwd.getpwuid(NOBODY).pw_name, True)


def test_the_page_leaves_another_programs_folder_alone_and_waits_for_its_address(start_manager):
    systemd, unit = start_manager(system=True), "keep-gpu-serve.service"
    install = ["service", "install", "--serve", "--run-as", NOBODY]
    install += ["--ledger", "/var/lib/theirs/gpus.db", "--host", "192.0.2.1"]
    assert "no folder /var/lib/theirs" in systemd.keep_gpu(*install, expect=2).err
    folder = systemd.path("/var/lib/theirs")
    folder.mkdir(parents=True)
    (folder / "data").touch()
    os.chown(folder, 1, NOBODY)
    folder.chmod(0o770)

    systemd.keep_gpu(*install, expect=1)
    until(lambda: systemd.show("NRestarts", unit) != "0")
    systemd.run("ip", "address", "add", "192.0.2.1/32", "dev", "lo")  # of the manager's own network
    until(lambda: systemd.show("SubState", unit) == "running")
    assert (folder / "gpus.db").exists()
    owners = folder.stat().st_uid, (folder / "data").stat().st_uid
    assert (owners, folder.stat().st_mode & 0o777) == ((1, 0), 0o770)


@pytest.mark.parametrize("name", ["install", "print"])
def test_no_flag_is_declared_twice(name):
    command = typer.main.get_command(service_command).commands[name]
    flags = [flag for parameter in command.params for flag in parameter.opts]
    assert [flag for flag in flags if flags.count(flag) > 1] == []


@pytest.mark.box(gpus=0)
def test_units_carry_what_locates_the_gpu_libraries(box):
    names = ["LD_LIBRARY_PATH", "ROCM_PATH", "HSA_OVERRIDE_GFX_VERSION", "CUDA_MPS_PIPE_DIRECTORY"]
    for name in names:
        box.env.pop(name, None)
    for kind in ([], ["--serve"]):
        unit = box.run("service", "print", *kind, env={name: f"/{name}" for name in names}).out
        assert all(f"\nEnvironment={name}=/{name}\n" in unit for name in names)
    plain = box.run("service", "print").out
    assert not any(name in plain for name in names)


@pytest.mark.box(gpus=0)
def test_the_pages_unit_verifies_and_takes_no_hold_options(box):
    need_analyze()
    unit, ledger = box.folder / "keep-gpu-serve.service", Path("/srv/a b%h$X/ledger.db")
    unit.write_text(box.run("service", "print", "--serve", "--system", "--ledger", ledger).out)
    verify = ["systemd-analyze", "verify", "--recursive-errors=no", unit]
    done = subprocess.run(verify, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert '--ledger "/srv/a b%%h$$X/ledger.db" --read-only' in unit.read_text()
    assert 'ReadWritePaths="/srv/a b%%h$X"' in unit.read_text()
    assert "holds nothing" in box.run("service", "print", "--serve", "--gpus", "0", expect=2).err
    assert "go with --serve" in box.run("service", "print", "--port", "1", expect=2).err


@pytest.mark.box(gpus=0)
@pytest.mark.parametrize("scope", ["--system", "--user"])
def test_the_printed_unit_verifies_whatever_its_paths_hold(box, scope):
    need_analyze()
    odd = {"XDG_CONFIG_HOME": str(box.folder / 'a b%h$X"\n'), "CUDA_VISIBLE_DEVICES": "0, 1%"}
    unit = box.folder / "keep-gpu.service"
    unit.write_text(box.run("service", "print", scope, env=odd).out)
    verify = ["systemd-analyze", "verify", "--recursive-errors=no", unit]
    done = subprocess.run(verify, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert 'Environment="CUDA_VISIBLE_DEVICES=0, 1%%"' in unit.read_text()
    assert ("ProtectSystem=strict" in unit.read_text()) == (scope == "--system")
    assert (r'/a b%%h$$X\x22\x0a/keep-gpu/service.toml"' in unit.read_text()) == (scope == "--user")
    assert not os.path.exists(odd["XDG_CONFIG_HOME"])


@pytest.mark.parametrize("theirs", ["systemd/user/keep-gpu.service", "keep-gpu/service.toml"])
def test_a_file_that_install_did_not_write_is_left_alone(box, theirs):
    path, env = box.folder / "config" / theirs, contained(box)
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    for words in (["install", "--gpus", "0"], ["uninstall"]):
        assert (
            "not written by keep-gpu" in box.run("service", *words, "--user", env=env, expect=2).err
        )
    assert [each.read_text() for each in (box.folder / "config").rglob("*.*")] == ["mine"]


def test_install_never_takes_a_whole_machine_by_accident(box):
    env = contained(box)
    assert "--gpus or --count" in box.run("service", "install", "--user", env=env, expect=2).err
    assert (
        "no GPU 7" in box.run("service", "install", "--user", "--gpus", "7", env=env, expect=2).err
    )
    assert not (box.folder / "config").exists()


def test_a_services_stop_does_not_wait_for_a_job_which_keeps_its_claim(box):
    service = box.start("service", "run", "--gpus", "0", "--name", "exp").reaches("holding")
    run = box.start("run", "--hold", "exp", "sh", "-c", "echo started; exec sleep 170")
    run.says("started")
    assert service.send(signal.SIGTERM).code == 0
    assert "1 of 2 GPUs is taken" in box.run("--count", "2", expect=75).err
    assert run.send(signal.SIGTERM).code == 143


def test_a_service_lets_its_last_notification_finish(box):
    command = "grep -q lost && sleep 0.5 && touch told"
    service = box.start("service", "run", "--gpus", "0", "--notify", command).reaches("holding")
    box.machine.fault("lost", 0)
    assert (service.code, (box.folder / "told").exists()) == (1, True)


def test_a_system_service_cannot_take_the_name_of_the_limits_file(box):
    words = ["service", "install", "--system", "--gpus", "0", "--name", "limits"]
    assert "is for the admin's limits" in box.run(*words, env=contained(box), expect=2).err
