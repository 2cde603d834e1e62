import pytest

from keep_gpu import SettingsError, config
from keep_gpu.options import OPTIONS, HoldOptions, HoldSettings
from tests.support import GIB

PLAIN = 'gpus = "0,1"\nvram = "20GiB"\nbusy-threshold = 40\nfor = "2h"\nwait = true\nnote = "é"\n'


@pytest.fixture
def read(tmp_path, monkeypatch):
    for option in config.FLAGS.values():
        for variable in option.variables:
            monkeypatch.delenv(variable, raising=False)

    def read(data, **flags):
        (tmp_path / "hold.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
        return config.settings_from(config.gather(flags, tmp_path / "hold.toml"))

    return read


@pytest.mark.parametrize(
    "data",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("busy-threshold", "busy_threshold"),
        PLAIN.replace("busy-threshold = 40", 'util-threshold = "40%"'),
        PLAIN.replace('"0,1"', "[0, 1]"),
        PLAIN.replace('"0,1"', '["0", "1"]'),
        PLAIN.replace('"2h"', "02:00:00"),
        PLAIN.replace('"20GiB"', str(20 * GIB)),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, data):
    settings = read(data)
    assert (settings.gpu_ids, settings.vram_to_keep.amount) == ((0, 1), 20 * GIB)
    assert (settings.busy_threshold, settings.duration) == (40, 7200)
    assert (settings.wait, settings.note) == (True, "é")


def test_flags_beat_variables_which_beat_the_file(read, monkeypatch):
    monkeypatch.setenv("KEEP_GPU_BUSY_THRESHOLD", "50")
    monkeypatch.setenv("KEEP_GPU_GPUS", "3")
    settings = read(PLAIN, gpus="all", wait=False)
    assert (settings.gpu_ids, settings.wait) == (None, False)
    assert (settings.busy_threshold, settings.duration) == (50, 7200)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("busy_treshold = 1", "unknown key 'busy_treshold'; did you mean 'busy-threshold'?"),
        ('vram_to_keep = "1GiB"', "did you mean 'vram'?"),
        ("vram = 20", "vram: '20' is ambiguous"),
        ("for = 2", "for: '2' is ambiguous"),
        ('engine = "toch"', "did you mean 'torch'?"),
        ("name = [1]", "name: [1] is not a name"),
        ("vram = 20GiB", "not valid TOML"),
        ("[hold]\ncount = 1", "under no heading"),
        ("max_retries = 1\nmax-retries = 2", "set twice"),
        *[
            (text.encode(encoding), "is not UTF-8 text; save it as UTF-8")
            for text, encoding in [
                ('note = "é"', "latin-1"),
                ("count = 1", "utf-16"),
                ("count = 1", "utf-16-le"),
                ("count = 1", "utf-16-be"),
            ]
        ],
    ],
)
def test_a_mistake_names_the_file_and_the_cause(read, data, words):
    with pytest.raises(SettingsError, match=r"hold\.toml") as caught:
        read(data)
    assert words in str(caught.value)


def test_a_bad_or_mistyped_variable_is_named(read, monkeypatch, caplog):
    monkeypatch.setenv("KEEP_GPU_VRM", "1GiB")
    read("")
    assert "did you mean 'KEEP_GPU_VRAM'" in caplog.text
    monkeypatch.setenv("KEEP_GPU_VRAM", "lots")
    with pytest.raises(SettingsError, match=r"^KEEP_GPU_VRAM: 'lots'"):
        read("")


def test_a_timeout_means_waiting_whatever_the_file_says(read):
    assert read("wait = false", **{"wait-timeout": "1h"}).wait
    assert not read('wait-timeout = "1h"', wait=False).wait


def test_a_vast_list_of_gpus_is_refused_at_once(read):
    listed = ",".join(f"GPU-{number:x}" for number in range(25_000))
    with pytest.raises(SettingsError, match="more than 1024 GPUs"):
        read(f'gpus = "{listed}"')


def test_type_checkers_know_every_option():
    of_holds = OPTIONS.keys() & vars(HoldSettings())
    assert {*HoldOptions.__annotations__, "gpu_ids", "count"} == of_holds
