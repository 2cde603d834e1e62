"""What NFS and newer Pythons do differently."""

import errno
import os
import resource
from pathlib import Path

import pytest

from keep_gpu.storage import spool
from keep_gpu.system import files
from keep_gpu.system.records import read_record
from keep_gpu.system.spawn import Inheritance


@pytest.mark.parametrize("code", [errno.ENOENT, errno.EIO])
def test_a_rename_that_fails_after_it_has_happened_counts(tmp_path, monkeypatch, code):
    def replace_and_fail(source, target):
        os.replace(source, target)
        raise OSError(code, os.strerror(code))

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(Path, "replace", replace_and_fail)
    spool.write(spool.Entry("1-a-job"))
    assert [spool.take("1-a-job"), spool.take("1-a-job")] == [True, False]


def test_a_storage_error_is_not_taken_for_an_absent_file(tmp_path):
    (loop := tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match="symbolic links"):
        files.exists(loop)


@pytest.mark.parametrize("unlimited", [-1, 2**64 - 1])
def test_no_limit_is_stored_alike_by_every_python(monkeypatch, unlimited):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (unlimited, unlimited))
    stored = read_record(Inheritance, {"limits": Inheritance().limits})
    assert {*stored.limits.values()} == {-1}
