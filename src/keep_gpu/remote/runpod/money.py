"""Hourly prices in US dollars, as people type and read them."""

import re

from keep_gpu.errors import SettingsError

_PLACES = 4
_PRICE = re.compile(r"\$?\s*(\d{1,6}(?:\.\d*)?|\.\d+)\s*(?:/\s*(?:h|hr|hour))?", re.ASCII)


def rounded(dollars: float) -> float:
    """Drop floating point's noise: 3 * 0.20 is just above 0.60, and would break that cap."""
    return round(float(dollars), _PLACES)


def parse_price(value: str) -> float:
    match = _PRICE.fullmatch(value.strip().lower())
    if not match or not float(match[1]):
        raise SettingsError(
            f"{value!r} is not a price above zero; write US dollars an hour with a point, like 0.60"
        )
    return float(match[1])


def format_price(dollars: float) -> str:
    whole, _, decimals = f"{dollars:.{_PLACES}f}".partition(".")
    return f"${whole}.{decimals.rstrip('0'):0<2}/h"
