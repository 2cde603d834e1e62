import pytest

from tests.lab.lab import Lab, need_lab


@pytest.fixture
def make_lab():
    need_lab()
    labs = []
    yield lambda *names, **shape: labs.append(Lab(names, **shape)) or labs[-1]
    for each in labs:
        each.close()


@pytest.fixture
def lab(make_lab):
    return make_lab("gpu1", "gpu2", "gpu3")
