"""Which offers match, asked of the library."""

import pytest

from keep_gpu.errors import SettingsError
from keep_gpu.runpod.offers import OfferFilter, format_price, parse_price
from keep_gpu.runpod.payloads import BadReplyError
from keep_gpu.runpod.renting import Stock
from keep_gpu.units import GIB
from tests.runpod.fake import TYPES, Reply


@pytest.fixture
def names(runpod, client):
    runpod.offer(*TYPES)
    return lambda **filters: {
        offer.gpu_type.name for offer in Stock(client, OfferFilter(**filters)).look().offers
    }


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (["rtx 4090"], {"RTX 4090"}),
        (["rtx4090"], {"RTX 4090"}),
        (["4090", "NVIDIA L40"], {"RTX 4090", "L40"}),
        (["nvidia geforce rtx 4090"], {"RTX 4090"}),
        (["l4"], {"L4"}),
        (["RTX 4080"], {"RTX 4080"}),
        (["a100"], {"A100 PCIe", "A100 SXM"}),
    ],
)
def test_gpu_types(names, typed, meant):
    assert names(gpu_types=tuple(typed)) == meant


@pytest.mark.parametrize(
    ("typed", "hint"),
    [("RTX 4900", "did you mean 'RTX 4090'"), ("a10", "'A100 PCIe'"), ("", "it has A100 PCIe, ")],
)
def test_an_unknown_type_gets_a_hint(names, typed, hint):
    with pytest.raises(SettingsError, match=hint):
        names(gpu_types=(typed,))


def test_a_card_sold_as_16_gb_meets_16_gib(names):
    assert names(min_vram_bytes=16 * GIB, max_price=0.2) == {"RTX A4000"}


def test_the_cap_is_for_all_gpus_and_includes_its_limit(names):
    assert names(count=3, max_price=0.6) == {"RTX 3070", "RTX A4000"}


def test_a_count_above_the_largest_machine_is_not_offered(names):
    assert names(count=8, clouds=("community",)) == set()


def test_a_price_of_zero_is_no_offer(runpod, names):
    catalog = runpod.catalog("SECURE")
    for entry in catalog["gpus"]:
        entry["price"]["secure"] = 0
    runpod.fail("SECURE", Reply(200, catalog))
    assert names(clouds=("secure",)) == set()


@pytest.mark.parametrize(
    "flaw",
    [{"availability": None}, {"availability": 3}, {"secure": 1}, {"price": {}}, {"memory": "80"}],
    ids=str,
)
def test_a_flawed_entry_is_an_error(runpod, names, flaw):
    catalog = runpod.catalog("SECURE")
    catalog["gpus"][-1] |= flaw
    runpod.fail("SECURE", Reply(200, catalog))
    with pytest.raises(BadReplyError, match=f"{next(iter(flaw))}' for A100 SXM"):
        names()


@pytest.mark.parametrize("text", ["0.60", ".6", "$0.60", " $0.60/h ", "0.6/hr"])
def test_prices(text):
    assert format_price(parse_price(text)) == "$0.60/h"


def test_a_price_has_cents_and_only_the_further_places_that_it_needs():
    shown = [format_price(dollars) for dollars in (10, 0.6, 0.125, 0.1005)]
    assert shown == ["$10.00/h", "$0.60/h", "$0.125/h", "$0.1005/h"]


@pytest.mark.parametrize(
    "text", ["", "0", "-1", "0,60", "nan", "inf", "60c", "0_60", "6e1", "0.6.0"]
)
def test_bad_prices(text):
    with pytest.raises(SettingsError, match="not a price"):
        parse_price(text)
