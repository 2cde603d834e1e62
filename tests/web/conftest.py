import pytest

from tests.web.browser import chromium


@pytest.fixture(scope="module")
def _chromium():
    with chromium() as running:
        yield running


@pytest.fixture
def browser(_chromium):
    _chromium.complaints()  # an earlier test's
    yield _chromium
    _chromium.driver.get("about:blank")
