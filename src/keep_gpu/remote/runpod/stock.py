"""Look at the stock in every wanted cloud, once or for as long as it takes."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from keep_gpu.remote.runpod.errors import BadReplyError, TemporaryError
from keep_gpu.remote.runpod.offers import Catalog, GPUType, Offer, OfferFilter

if TYPE_CHECKING:
    from keep_gpu.remote.runpod.client import Client

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Survey:
    """The matching offers, cheapest first.

    A `silent` cloud did not answer this time. Its last offers stay, as they may still be there.
    """

    offers: list[Offer]
    silent: tuple[str, ...] = ()

    @property
    def fresh(self) -> list[Offer]:
        return [offer for offer in self.offers if offer.cloud not in self.silent]


class Stock:
    def __init__(self, client: "Client", wanted: OfferFilter) -> None:
        self._client = client
        self._wanted = wanted
        self._catalogs: dict[str, Catalog] = {}
        self._problems: dict[str, str] = {}
        # Never forgotten, so that a type that leaves the catalog does not turn into a typo.
        self._known: set[GPUType] = set()

    def look(self) -> Survey:
        """One complete survey, or an error."""
        for cloud in self._wanted.clouds:
            self._client.persist(partial(self._read, cloud))
        return self._survey(silent=())

    def watch(self, interval: float, timeout: float = math.inf) -> Iterator[Survey]:
        """A survey every `interval` seconds, through any outage, until `timeout` has passed."""
        deadline = time.monotonic() + timeout
        while True:
            silent = tuple(cloud for cloud in self._wanted.clouds if not self._answers(cloud))
            yield self._survey(silent)
            pause = max(interval, self._client.quiet_seconds)
            time.sleep(max(0, min(pause, deadline - time.monotonic())))
            if time.monotonic() >= deadline:
                return

    def _answers(self, cloud: str) -> bool:
        """Read one cloud. An outage is logged as it starts and ends, not at every look."""
        if self._client.quiet_seconds:
            return False
        try:
            self._read(cloud)
        except (TemporaryError, BadReplyError) as error:
            if isinstance(error, BadReplyError) and cloud not in self._catalogs:
                raise  # it has never made sense, so waiting will not help
            if self._problems.get(cloud) != str(error):
                log.warning("%s cloud: %s; still watching", cloud, error)
            self._problems[cloud] = str(error)
            return False
        if self._problems.pop(cloud, None):
            log.info("%s cloud: RunPod answers again", cloud)
        return True

    def _read(self, cloud: str) -> None:
        self._catalogs[cloud] = self._client.catalog(cloud, self._wanted)
        self._known.update(self._catalogs[cloud].gpu_types)

    def _survey(self, silent: tuple[str, ...]) -> Survey:
        if self._known and not silent:
            self._wanted.check_spelling(self._known)
        offers = (offer for catalog in self._catalogs.values() for offer in catalog.offers)
        return Survey(self._wanted.select(offers, self._known), silent)
