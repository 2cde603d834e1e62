"""Where the key comes from, and that it goes nowhere but to the API."""

import signal
import subprocess
import sys

import pytest

from keep_gpu.errors import SettingsError
from tests.runpod.fake import KEY, Reply, problem


@pytest.fixture
def load(monkeypatch, runpod, tmp_path):
    from keep_gpu.runpod.rest import Account

    monkeypatch.setenv("RUNPOD_API_KEY", "another-account")
    monkeypatch.setenv("RUNPOD_API_BASE_URL", runpod.url)

    def load(data):
        (tmp_path / ".env").write_bytes(data)
        return Account.load(tmp_path / ".env")

    return load


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("RUNPOD_API_KEY={}", "utf-8-sig"),
        ("# café\r\nA=1\r\nexport RUNPOD_API_KEY='{}'\r\n", "utf-8"),
        ('A=1\r  RUNPOD_API_KEY = " {}\u00a0"  # mine\r', "utf-8"),
    ],
)
def test_env_files_as_people_save_them(load, text, encoding):
    assert load(text.format(KEY).encode(encoding)).key == KEY


def test_a_file_in_another_encoding_is_refused(load):
    with pytest.raises(SettingsError, match="UTF-8") as caught:
        load(f"# café\nRUNPOD_API_KEY={KEY}".encode("cp1252"))
    assert KEY not in str(caught.value)


@pytest.mark.parametrize("text", ["", "{}", "RUNPOD_API_KEY=", 'RUNPOD_API_KEY="{}'])
def test_a_file_without_the_key_does_not_fall_back(load, text):
    with pytest.raises(SettingsError, match="needs a line RUNPOD_API_KEY="):
        load(text.format(KEY).encode())


@pytest.mark.parametrize("ending", ["", "/", "/v2/"])
def test_the_address_may_come_from_the_file(load, closed_port_url, ending):
    text = f"RUNPOD_API_KEY={KEY}\nRUNPOD_API_BASE_URL={closed_port_url}{ending}"
    assert load(text.encode()).base_url == closed_port_url


@pytest.mark.parametrize("url", ["localhost:1", "http://", "http://localhost:x", "http://a@[::1]"])
def test_bad_addresses(load, url):
    with pytest.raises(SettingsError, match="RUNPOD_API_BASE_URL is not"):
        load(f"RUNPOD_API_KEY={KEY}\nRUNPOD_API_BASE_URL={url}".encode())


def test_the_file_beats_the_variable_and_loopback_skips_the_proxy(run, tmp_path, closed_port_url):
    (tmp_path / ".env").write_text(f"RUNPOD_API_KEY={KEY}\n")
    variables = {"RUNPOD_API_KEY": "another-account", "HTTP_PROXY": closed_port_url}
    result = run("pods", "--env-file", tmp_path / ".env", **variables)
    assert (result.code, result.out) == (0, "The account has no pods.\n")


@pytest.mark.parametrize(
    ("key", "code", "cause"),
    [
        (None, 2, "set RUNPOD_API_KEY"),
        ("hush1234\nhush", 2, "character 9"),
        ("hush1234\u00e9", 2, "character 9"),
        ("hush1234", 77, "bad token in Bearer [key]"),
    ],
)
def test_a_bad_key_is_not_shown(run, key, code, cause):
    result = run("pods", "--debug", RUNPOD_API_KEY=key)
    assert result.code == code
    assert cause in result.err
    assert "Traceback" in result.err
    assert "hush" not in result.out + result.err


def test_a_key_that_the_server_echoes_is_not_shown(runpod, run):
    runpod.add_pod(f"named {KEY}")
    broken_header = Reply(200, {}, {f"bad {KEY}": "x"})
    runpod.fail("list", broken_header, problem(500, "x" * 490 + KEY))
    result = run("pods", "--debug")
    assert "named [key]" in result.out
    assert result.err.count("[key]") == 2


def test_a_key_that_the_notify_command_prints_is_not_shown(runpod, start):
    runpod.offer("L4")
    watch = start("watch", "--notify", 'echo "got $RUNPOD_API_KEY"; false')
    watch.expect("got [key]")
    assert watch.finish(signal.SIGINT).code == 0


def test_without_the_extra_the_command_says_how_to_get_it(monkeypatch, runpod):
    monkeypatch.setenv("RUNPOD_API_BASE_URL", runpod.url)
    script = (
        "import sys; sys.modules.update(httpx=None, dotenv=None);"
        "from keep_gpu.__main__ import main; main()"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, "runpod", "pods"], capture_output=True, text=True
    )
    assert result.returncode == 69
    assert 'pip install ".[runpod]"' in result.stderr
