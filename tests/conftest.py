import os
import shutil

import pytest

import keep_gpu
from tests import support


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # before any worker starts
        support.compile_bytecode(keep_gpu.__path__[0])
        support.compile_bytecode(support.ROOT / "tests")


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in this hook
def pytest_collection_modifyitems(items):
    """Save torch imports, and end with the quick tests so that the workers finish together."""
    for item in items:
        shape = _shape(item)
        if getattr(item.obj, "runs_inside", False) and (shape.get("torch") or shape.get("amd")):
            # A worker imports torch once for each kind of machine that it meets.
            item.add_marker(pytest.mark.xdist_group("amd" if shape.get("amd") else "torch"))
    items.sort(key=lambda item: (not item.get_closest_marker("long"), _is_quick(item)))


def _is_quick(item):
    return "make_box" not in item.fixturenames and not item.get_closest_marker("xdist_group")


def _shape(item):
    marks = reversed(list(item.iter_markers("box")))
    return {name: value for mark in marks for name, value in mark.kwargs.items()}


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
        boxes[-1].fork_commands(*["torch"] * shape.get("amd", False))  # it lists the GPUs there
        return boxes[-1]

    yield make
    for box in boxes:
        box.close()
        shutil.rmtree(box.folder, ignore_errors=True)


@pytest.fixture
def box(request, make_box):
    """Two simulated NVIDIA GPUs of 80 GiB, unless `@pytest.mark.box(...)` says otherwise."""
    return make_box(**_shape(request.node))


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
