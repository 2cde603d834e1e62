"""Hourly prices in US dollars, as people type and read them."""

import contextlib
import re

from keep_gpu.errors import SettingsError

_PLACES = 4


def rounded(dollars: float) -> float:
    """Drop floating point's noise: 3 * 0.20 is just above 0.60, and would break that cap."""
    return round(float(dollars), _PLACES)


def parse_price(value: str) -> float:
    # Only digits and points reach `float`, which would read 0_60 as a cap of 60 dollars.
    if match := re.fullmatch(r"\s*\$?\s*([\d.]+)\s*(/\s*(h|hr|hour))?\s*", value.lower()):
        with contextlib.suppress(ValueError):
            if 0 < (dollars := float(match[1])) < 10**6:
                return dollars
    raise SettingsError(
        f"{value!r} is not a price above zero; write US dollars an hour with a point, like 0.60"
    )


def format_price(dollars: float) -> str:
    """With cents, and up to two more places if they are needed."""
    return f"${dollars:.{_PLACES}f}".removesuffix("0").removesuffix("0") + "/h"
