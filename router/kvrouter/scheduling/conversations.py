"""Follows conversations from turn to turn, and keeps each worker's live set. No I/O.

A conversation is live while a turn runs, and afterwards for as long as nearly all pauses between turns last.
"""

from collections import OrderedDict, deque

from msgspec import Struct

from kvrouter.fleet.ledger import Clock
from kvrouter.fleet.registry import Registry
from kvrouter.fleet.worker import Worker
from kvrouter.scheduling.recognition import BLOCK_TOKENS, KnownTurns, Match, Relation, Turn
from kvrouter.scheduling.request import QueuedRequest

# A shorter prompt takes too little of a cache to be worth following.
MIN_TOKENS = 64
# Beyond either bound, the conversation that has been silent for longest is forgotten.
MAX_CONVERSATIONS = 1 << 15
MAX_BLOCKS = 1 << 19
MAX_REFUSED = 4096
MAX_NEWS = 4096
# A prompt that comes again later than this is no retry.
RETRY_SECONDS = 600.0
# The time for which an idle conversation is live: this quantile of so many pauses, within these bounds.
PAUSE_QUANTILE = 0.95
PAUSES = 200
FIRST_LIVE_SECONDS = 60.0
MIN_LIVE_SECONDS = 5.0
MAX_LIVE_SECONDS = 300.0
# The end of a turn on a replica that has died is never reported.
MAX_RUNNING_SECONDS = 600.0


class TurnReport(Struct, array_like=True, gc=False, tag="turn"):
    """A turn was sent to a worker."""

    turn: Turn
    worker: str
    earlier: int | None  # the end key of the turn that it shares the most with
    follows: bool
    continues: bool


class EndReport(Struct, array_like=True, gc=False, tag="end"):
    end_key: int
    answered: bool


News = TurnReport | EndReport


class Conversations:
    def __init__(self, registry: Registry, clock: Clock) -> None:
        self.live_seconds = FIRST_LIVE_SECONDS
        self.evicted_tokens = 0
        # For other replicas. None while there are none.
        self._news: deque[News] | None = None
        self._workers = registry.named
        self._clock = clock
        self._turns = KnownTurns()
        self._homes: dict[Turn, Worker] = {}  # of the live ones
        # Since when, oldest first.
        self._running: OrderedDict[Turn, float] = OrderedDict()
        self._idle: OrderedDict[Turn, float] = OrderedDict()
        self._ended_at: dict[Turn, float] = {}
        self._pauses: list[float] = []
        self._refused: OrderedDict[int, float] = OrderedDict()  # first arrivals, by end key

    def recognize(self, request: QueuedRequest) -> None:
        """Tell a request that has just arrived where it stands."""
        request.first_arrival = request.arrival
        if request.prompt.length < MIN_TOKENS or not (request.generates and request.may_wait):
            return
        match = self._turns.match(request.base_model, request.prompt, self._running)
        request.match = match
        request.continues = match.relation is Relation.CONTINUATION
        request.begins = match.relation is Relation.NEW and not (request.resumed or request.has_history)
        first_try = self._refused.pop(match.turn.end_key, request.arrival)
        if request.arrival - first_try < RETRY_SECONDS:
            request.first_arrival = first_try
        if request.continues and match.earlier in self._homes:
            request.evicted_tokens = _evicted_tokens(request, match, self._homes[match.earlier])
            self.evicted_tokens += request.evicted_tokens

    def refuse(self, request: QueuedRequest) -> None:
        """Its client may ask again, and then keeps its place."""
        if request.match:
            self._refused[request.match.turn.end_key] = request.first_arrival
            if len(self._refused) > MAX_REFUSED:
                self._refused.popitem(last=False)

    def send(self, request: QueuedRequest, worker: Worker) -> None:
        """The worker will have its prompt. Call for each of its plans."""
        match = request.match
        if match is None or self._homes.get(match.turn) is worker:
            return
        if match.version != self._turns.version and match.turn not in self._homes:
            # Others with the same system prompt may have been sent meanwhile.
            match = self._turns.match(request.base_model, request.prompt, self._running)
            request.match = match
        earlier = match.earlier.end_key if match.earlier else None
        continues = match.relation is Relation.CONTINUATION
        self._announce(TurnReport(match.turn, worker.name, earlier, match.follows, continues))

    def end(self, request: QueuedRequest) -> None:
        if request.match and request.match.turn in self._running:
            self._announce(EndReport(request.match.turn.end_key, request.answered))

    def take_news(self, *, is_wanted: bool) -> list[News]:
        """Since the last call. None is kept while none `is_wanted`."""
        news = list(self._news or ())
        self._news = deque(maxlen=MAX_NEWS) if is_wanted else None
        return news

    def apply(self, news: News) -> None:
        """From this replica or another."""
        if isinstance(news, TurnReport):
            self._begin_turn(news)
        elif (turn := self._turns.by_end.get(news.end_key)) and turn in self._running:
            self._end_turn(turn)
            if not news.answered:
                self._retire(turn)  # or prompts that fail could keep others waiting

    def expire(self) -> None:
        now = self._clock()
        while self._running and now - next(iter(self._running.values())) > MAX_RUNNING_SECONDS:
            self._end_turn(next(iter(self._running)))
        while self._idle and now - next(iter(self._idle.values())) > self.live_seconds:
            self._retire(next(iter(self._idle)))

    def _announce(self, news: News) -> None:
        self.apply(news)
        if self._news is not None:
            self._news.append(news)

    def _begin_turn(self, report: TurnReport) -> None:
        turn = report.turn
        turns = self._turns
        worker = self._workers.get(report.worker)
        if worker is None:
            return
        if report.earlier is not None and (earlier := turns.by_end.get(report.earlier)):
            self._update_earlier(earlier, report)
        if repeated := turns.by_end.get(turn.end_key):
            self._forget(repeated)
        turns.add(turn)
        self._running[turn] = self._clock()
        self._homes[turn] = worker
        _join(worker, turn)
        while len(turns.by_end) > MAX_CONVERSATIONS or turns.blocks > MAX_BLOCKS:
            self._forget(next(iter(turns.by_end.values())))

    def _update_earlier(self, earlier: Turn, report: TurnReport) -> None:
        if report.follows and report.continues:
            if earlier in self._ended_at:
                self._count_pause(self._clock() - self._ended_at[earlier])
            self._forget(earlier)
        elif report.follows:
            self._retire(earlier)  # it is remembered, in case that this was a stranger
        elif earlier.shared_blocks < report.turn.shared_blocks <= len(earlier.keys):
            earlier.shared_blocks = report.turn.shared_blocks
            if home := self._homes.get(earlier):
                home.live.remove(earlier)
                _join(home, earlier)

    def _end_turn(self, turn: Turn) -> None:
        now = self._clock()
        del self._running[turn]
        self._idle[turn] = now
        self._ended_at[turn] = now

    def _retire(self, turn: Turn) -> None:
        """It is no longer live."""
        self._running.pop(turn, None)
        self._idle.pop(turn, None)
        if home := self._homes.pop(turn, None):
            home.live.remove(turn)

    def _forget(self, turn: Turn) -> None:
        self._retire(turn)
        self._ended_at.pop(turn, None)
        self._turns.remove(turn)

    def _count_pause(self, seconds: float) -> None:
        self._pauses.append(seconds)
        if len(self._pauses) == PAUSES:
            long_pause = sorted(self._pauses)[int(PAUSE_QUANTILE * PAUSES)]
            self.live_seconds = min(max(long_pause, MIN_LIVE_SECONDS), MAX_LIVE_SECONDS)
            self._pauses.clear()


def _join(worker: Worker, turn: Turn) -> None:
    shared_key = turn.keys[turn.shared_blocks - 1] if turn.shared_blocks else 0
    worker.live.add(turn, turn.tokens, turn.shared_blocks * BLOCK_TOKENS, shared_key)


def _evicted_tokens(request: QueuedRequest, match: Match, home: Worker) -> int:
    """A worker that is down or keeps no prefixes has evicted nothing, and any hit ends a little early."""
    if not (home.healthy and home.report.caches_prefixes):
        return 0
    lost = match.known_tokens - home.cached_tokens(request)
    if lost <= home.cache.alignment + BLOCK_TOKENS:
        return 0
    return lost
