"""The hosts file."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keep_gpu import SettingsError
from keep_gpu.ssh import hosts
from keep_gpu.ssh.hosts import Host

CLEAN = "# The lab\ngpu1\n\nalice@gpu2.example.org   ~/my venv/bin/keep-gpu  # old\n"
HOSTS = [Host("gpu1"), Host("alice@gpu2.example.org", "~/my venv/bin/keep-gpu")]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(hosts, "SYSTEM_FILE", tmp_path / "system")
    (tmp_path / "keep-gpu").mkdir()
    return tmp_path / "keep-gpu/hosts"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("   ", "\t").encode(),
        CLEAN.replace("   ", "\N{NO-BREAK SPACE}").replace("gpu1", "  gpu1 \ngpu1").encode(),
        CLEAN.replace("~/my venv/bin/keep-gpu", '"$HOME/my venv/bin/keep-gpu"').encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(file, saved):
    file.write_bytes(saved)
    assert hosts.named("all") == HOSTS
    assert hosts.named("gpu9, alice@gpu2.example.org,gpu9") == [Host("gpu9"), HOSTS[1]]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "latin-1"])
def test_another_encoding_is_refused(file, encoding):
    file.write_text("# café\ngpu1" if encoding == "latin-1" else CLEAN, encoding)
    with pytest.raises(SettingsError, match="hosts is not UTF-8 text; save it as UTF-8"):
        hosts.named("all")


def test_the_users_file_comes_before_the_systems(file):
    with pytest.raises(SettingsError, match=f"there is no {file} or"):
        hosts.named("all")
    hosts.SYSTEM_FILE.write_text("theirs")
    assert hosts.named("all") == [Host("theirs")]
    file.write_text("mine")
    assert hosts.named("all") == [Host("mine")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gpu1\n-oProxyCommand=x", "line 2: '-oProxyCommand=x' is not an ssh destination"),
        ("gpu1;reboot", "not an ssh destination"),
        ("gpu1,gpu2", "not an ssh destination"),
        ("gpu1 gpu2", "'gpu2' is not a path; write one host to a line"),
        ("gpu1 /a/keep-gpu\ngpu1 /b/keep-gpu", "listed twice"),
        ("gpu1:2222\ngpu2:8", "line 1: .* write ssh://gpu1:2222"),
        ("[trainers]\ngpu1", "line 1: .* is not an ssh destination"),
        ("gpu[01:03]", "not an ssh destination"),
        ("gpu1 key_file=/a/key", "is not a path"),
        ("gpu[3-1]", "must name 1 to 1,000 machines"),
        ("gpu[1-999][1-999]", "must name 1 to 1,000 machines"),
        ("# none yet", "names none"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(file, text, cause):
    file.write_text(text)
    with pytest.raises(SettingsError, match=cause):
        hosts.named("all")


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("gpu[01-03]", "gpu01 gpu02 gpu03"),
        ("gpu[1,3],big", "gpu1 gpu3 big"),
        ("al@r[1-2]n[9-10].lab", "al@r1n9.lab al@r1n10.lab al@r2n9.lab al@r2n10.lab"),
        ("::1 al@fe80::1%eth0 ssh://al@gpu1:22 al@corp@gpu1", None),
    ],
)
def test_ranges_and_addresses(file, typed, names):
    assert [host.name for host in hosts.named(typed)] == (names or typed).split()


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(st.sampled_from("gpu1 \t\n#-~/@[],:$`'\";(é\0")))
def test_no_text_gives_a_name_that_ssh_or_a_shell_would_act_on(text):
    try:
        found = hosts.parse(text, "hosts")
    except SettingsError:
        return
    assert all(host.name[0] != "-" and not {*host.name} & {*" \t\n$`'\";(\0"} for host in found)
