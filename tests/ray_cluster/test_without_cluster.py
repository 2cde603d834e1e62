"""What the commands say before they get as far as a cluster."""

import socket
import sys
import time

import pytest

WITHOUT_RAY = "import sys; sys.modules['ray'] = None; "


@pytest.mark.parametrize("command", [["hold"], ["status"], ["stop", "exp"]])
def test_without_the_extra_commands_say_how_to_install_it(make_box, command):
    main = WITHOUT_RAY + "from keep_gpu.__main__ import main; main()"
    done = make_box(0).spawn(sys.executable, "-c", main, "ray", *command)
    assert done.code == 69
    assert 'pip install ".[ray]"' in done.err


def test_without_the_extra_python_says_so_too(make_box):
    program = WITHOUT_RAY + "import keep_gpu; keep_gpu.ray.attach('exp')"
    done = make_box(0).spawn(sys.executable, "-c", program)
    assert done.code == 1
    assert "UnavailableError: Ray is not installed" in done.err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--count", "0"], "--count: '0' is not a whole number"),
        (["--cpus-per-gpu", "0.5"], "--cpus-per-gpu: '0.5' is not a whole number"),
        (["--cpu-bundles", "-1"], "--cpu-bundles: '-1' is not a whole number"),
        (["--strategy", "spred"], "did you mean 'spread'?"),
        (["--name", "a/b"], "is not a name"),
        (["--gpus", "0"], "No such option"),
    ],
)
def test_bad_options_are_refused(no_cluster, arguments, complaint):
    assert complaint in no_cluster.run("ray", "hold", *arguments, expect=2).err


def test_a_setting_that_cannot_be_obeyed_is_not_ignored(no_cluster):
    done = no_cluster.run("ray", "hold", env={"KEEP_GPU_SIMULATE": "2"}, expect=2)
    assert "'simulate' does not apply on Ray" in done.err


@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:10001"])
def test_an_address_that_is_no_head_is_refused(no_cluster, address):
    """Ray would start a cluster for `local`."""
    done = no_cluster.run("ray", "status", "--address", address, expect=2)
    assert "is not the address of a Ray head" in done.err


def test_nothing_at_the_address(no_cluster):
    done = no_cluster.run("ray", "hold", expect=69)
    assert f"no Ray cluster answers at {no_cluster.env['RAY_ADDRESS']}" in done.err


@pytest.mark.parametrize(
    ("reply", "cause"), [(b"", "timed out"), (b"HTTP/1.1 400 Bad Request\r\n", "something else")]
)
def test_a_hung_or_foreign_server_is_given_up_within_seconds(no_cluster, reply, cause):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        address = f"127.0.0.1:{server.getsockname()[1]}"
        command = no_cluster.start("ray", "status", "--address", address)
        with server.accept()[0] as caller:
            began = time.monotonic()
            caller.sendall(reply)
            assert command.code == 69
    assert time.monotonic() - began < 20
    assert f"no Ray cluster answers at {address}: {cause}" in command.err
