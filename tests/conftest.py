import os
import shutil

import pytest

from tests import support


@pytest.fixture
def make_box():
    """Make machines: `make_box(4, amd=True, faults=["lost"])`. With 0 GPUs, no simulator."""
    boxes = []

    def make(gpus=2, *, torch=False, **shape):
        torch = torch or shape.get("amd", False)
        if gpus:
            support.need_torch() if torch else support.need_gpusim()
        boxes.append(support.Box.create(gpus, **shape))
        boxes[-1].torch = torch
        return boxes[-1]

    yield make
    for box in boxes:
        box.close()
        shutil.rmtree(box.folder, ignore_errors=True)


@pytest.fixture
def box(request, make_box):
    """Two simulated NVIDIA GPUs of 80 GiB, unless `@pytest.mark.box(...)` says otherwise."""
    marks = reversed(list(request.node.iter_markers("box")))
    return make_box(**{name: value for mark in marks for name, value in mark.kwargs.items()})


@pytest.fixture
def two_users():
    support.need_other_users()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    return _without_skips(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return _without_skips(report)


def _without_skips(report):
    """In CI a skip is a failure, or a missing tool would silently switch tests off."""
    if (
        report.skipped
        and os.environ.get("TESTS_MUST_RUN")
        and "optional:" not in str(report.longrepr)
    ):
        report.outcome = "failed"
        report.longrepr = f"must not be skipped here: {report.longrepr[-1]}"
    return report
