"""One worker's part in KV transfers: where it is, what it reads, and what is read from it. No I/O."""

from typing import Any

from kvrouter.fleet.flight import Flight
from kvrouter.fleet.ledger import Clock
from kvrouter.fleet.topology import BarredSources, Place, Reach

# The chance that a transfer which is planned now overlaps another that is.
OVERLAP = 0.5


class Transfers:
    def __init__(self, clock: Clock) -> None:
        self.place = Place()
        self.uplink: dict[Flight, None] = {}  # the transfers into its node, which the registry shares out
        self.sources = BarredSources()
        self.readers: set[Flight] = set()  # the decode legs of its prefills, on other workers
        self.coordinates: dict[str, Any] = {}  # what a connector has learned of it
        self._clock = clock

    def is_barred(self, prefiller: object) -> bool:
        return bool(self.sources) and prefiller in self.sources.barred(self._clock())

    def expect(self, flight: Flight, source: "Transfers") -> None:
        """The decode leg will read its KV from there."""
        source.readers.add(flight)
        flight.reach = self.place.reach(source.place)
        if flight.reach is not Reach.NODE:
            self.uplink[flight] = None

    def start(self, flight: Flight) -> None:
        if flight in self.uplink:
            flight.contending_tokens = self._contending_tokens(flight.new_tokens, under_way=True)

    def end(self, flight: Flight) -> None:
        self.uplink.pop(flight, None)

    def likely_contending_tokens(self, tokens: float, reach: Reach) -> float:
        """Those of other transfers that would delay one that is planned now."""
        if reach is Reach.NODE:
            return 0.0
        return OVERLAP * self._contending_tokens(tokens, under_way=False)

    def _contending_tokens(self, tokens: float, under_way: bool) -> float:
        """Transfers share a link equally, so each delays another by the smaller of the two."""
        for flight in list(self.uplink):
            if flight.first_token_at is not None:
                del self.uplink[flight]
        others = [flight for flight in self.uplink if flight.sent_at or not under_way]
        return sum(min(tokens, flight.new_tokens) for flight in others)
