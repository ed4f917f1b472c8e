import random
from collections import Counter
from itertools import pairwise

import pytest

from kvrouter.blocks import Prompt, pack
from kvrouter_loadtest.engine import (
    BlocksRemoved,
    BlocksStored,
    Engine,
    EngineConfig,
    Link,
    Pull,
    Sequence,
    SpeculativeConfig,
    VirtualClock,
)

BLOCK = 16


class Rig:
    """An engine with small blocks, and a record of its events and steps."""

    def __init__(self, clock=None, blocks=64, stepwise=True, **settings):
        self.clock = clock or VirtualClock()
        self.events, self.event_times, self.steps = [], [], []
        config = EngineConfig(block_size=BLOCK, cache_tokens=blocks * BLOCK, **settings)
        on_step = (lambda: self.steps.append(self.clock.now)) if stepwise else None
        self.engine = Engine(config, self.clock, on_events=self._record, on_step=on_step)

    def _record(self, events):
        self.events += events
        self.event_times.append(self.clock.now)

    def submit(self, prompt, output=1, **fields):
        sequence = Sequence(pack([*prompt, *range(9000, 9000 + output)]), len(prompt), **fields)
        self.engine.submit(sequence)
        return sequence

    def serve(self, prompt, output=1, **fields):
        sequence = self.submit(prompt, output, **fields)
        self.run_for(5)
        return sequence

    def run_for(self, seconds):
        self.clock.run(self.clock.now + seconds)

    def first_step(self, sequence):
        return self.steps.index(sequence.token_times[0])


@pytest.mark.parametrize(("length", "hit"), [(16, 0), (17, 16), (64, 48), (65, 64)])
def test_a_repeated_prompt_recomputes_its_last_token(length, hit):
    rig = Rig()
    assert [rig.serve(range(length)).cached_tokens for _ in range(2)] == [0, hit]


def test_generated_blocks_are_cached_but_for_the_last_token():
    rig = Rig()
    rig.serve(range(20), output=44)
    assert rig.serve([*range(20), *range(9000, 9044), 1, 2]).cached_tokens == 48


def test_a_salt_splits_the_cache():
    rig = Rig()
    assert [rig.serve(range(40), salt=salt).cached_tokens for salt in ("a", "b", "a")] == [0, 0, 32]


def test_siblings_in_one_step_share_their_prefix():
    rig = Rig()
    first, second = rig.submit(range(100)), rig.submit(range(100))
    rig.clock.run()
    assert (second.cached_tokens, second.token_times) == (96, first.token_times)


def test_eviction_takes_the_tail_of_the_least_recently_used_prompt():
    rig = Rig(blocks=9)
    old, recent = range(1000, 1065), range(2000, 2065)
    for prompt in (recent, old, recent, range(3000, 3033)):
        rig.serve(prompt)
    assert [rig.serve(prompt).cached_tokens for prompt in (recent, old)] == [64, 32]


def test_events_follow_their_step_and_carry_the_engines_own_hashes():
    rig = Rig(max_num_batched_tokens=32)
    rig.serve(range(70), salt="s")
    first, second = rig.events
    assert rig.event_times == rig.steps[:2]
    assert (first.parent, first.salt, first.tokens) == (None, "s", pack(range(32)))
    assert (second.parent, second.salt, second.tokens) == (first.hashes[-1], "", pack(range(32, 64)))
    assert not set(first.hashes) & set(Prompt(pack(range(70)), salt="s").keys("emulated", BLOCK))


def test_a_long_prompt_is_chunked_behind_running_decodes():
    rig = Rig(max_num_batched_tokens=101)
    stream, long, last = rig.submit([1], output=10), rig.submit(range(300)), rig.submit([2])
    rig.clock.run()
    assert list(stream.token_times) == rig.steps
    assert (rig.first_step(long), rig.first_step(last)) == (2, 3)


def test_a_prefill_stalls_the_streams_beside_it():
    rig = Rig(blocks=1024)
    stream = rig.submit([1], output=20)
    rig.run_for(0.05)
    rig.serve(range(8000))
    *_, usual, stall = sorted(later - earlier for earlier, later in pairwise(stream.token_times))
    assert usual < 0.01 and 0.15 < stall < 0.25


def test_max_num_seqs_bounds_the_batch():
    rig = Rig(max_num_seqs=2)
    sequences = [rig.submit([token], output=5) for token in range(3)]
    rig.run_for(0.001)
    assert (rig.engine.num_running, rig.engine.num_waiting) == (2, 1)
    rig.clock.run()
    assert [rig.first_step(sequence) for sequence in sequences] == [0, 0, 5]


def test_a_head_that_does_not_fit_blocks_the_queue():
    rig = Rig(blocks=10)
    sequences = [rig.submit(range(90), output=3), rig.submit(range(1000, 1090)), rig.submit([5])]
    rig.clock.run()
    assert [rig.first_step(sequence) for sequence in sequences] == [0, 3, 3]


def test_the_newest_sequence_is_preempted_and_resumes():
    rig = Rig(blocks=6)
    firsts = []
    old = rig.submit(range(30), output=60)
    new = rig.submit(range(1000, 1030), output=60, on_first_token=firsts.append)
    rig.clock.run()
    assert list(old.token_times) == rig.steps[:60]
    assert list(new.token_times) == rig.steps[:19] + rig.steps[60:]
    assert (rig.engine.counters.preemptions, firsts, len(new.token_times)) == (1, [new], 60)


def test_an_abort_frees_the_blocks_after_the_step_in_progress():
    rig = Rig(stepwise=False, max_num_seqs=1)
    running, queued = rig.submit(range(33), output=500), rig.submit([1])
    rig.run_for(0.05)
    generated = rig.engine.generated(running)
    rig.engine.abort(running)
    rig.engine.abort(queued)
    rig.clock.run()
    assert (running.finish_reason, queued.finish_reason, rig.engine.kv_usage) == ("abort", "abort", 0)
    assert 1 < generated == len(running.token_times) - 1


@pytest.mark.parametrize(("prompt", "output"), [(0, 1), (1, 0), (60, 5)])
def test_a_sequence_that_could_never_finish_is_refused(prompt, output):
    with pytest.raises(ValueError, match="cannot serve"):
        Rig(blocks=4).submit(range(prompt), output)


def test_a_link_is_shared_equally():
    clock = VirtualClock()
    link, ends = Link(clock, bytes_per_second=100, latency=0.5), {}
    link.send(300, lambda: ends.update(large=clock.now))
    clock.run(1)
    link.send(50, lambda: ends.update(small=clock.now))
    clock.run()
    assert ends == pytest.approx({"small": 2.5, "large": 4})


class TestSplitRequest:
    PROMPT = range(100)

    @pytest.fixture(autouse=True)
    def prefill(self):
        self.prefiller = Rig()
        self.decoder = Rig(self.prefiller.clock, max_num_seqs=1)
        # One block a second.
        self.link = Link(self.prefiller.clock, BLOCK * EngineConfig().model.kv_bytes_per_token, latency=0)
        self.pull = Pull(self.prefiller.serve(self.PROMPT, keep_kv=True).pin, self.link)

    def test_the_decoder_pulls_only_what_it_lacks_and_computes_nothing(self):
        self.decoder.serve(range(33))
        sequence = self.decoder.submit(self.PROMPT, output=3, pull=self.pull)
        self.decoder.run_for(4.9)
        engine = self.decoder.engine
        assert (engine.num_running, engine.num_waiting, len(self.decoder.events)) == (0, 1, 1)
        assert self.prefiller.engine.kv_usage == 7 / 64
        self.decoder.run_for(0.2)
        assert (sequence.finish_reason, self.prefiller.engine.kv_usage) == ("length", 0)
        assert (engine.counters.computed_tokens, engine.counters.pulled_tokens) == (33, 68)
        assert self.decoder.events[1].tokens == pack(range(32, 96))

    def test_a_pin_serves_one_reader(self):
        sequences = [self.decoder.submit(self.PROMPT, pull=self.pull) for _ in range(2)]
        self.decoder.clock.run()
        assert [sequence.finish_reason for sequence in sequences] == ["length", "error"]

    def test_an_unread_pin_expires(self):
        self.prefiller.run_for(24)
        assert self.prefiller.engine.kv_usage > 0
        self.prefiller.run_for(2)
        assert (self.prefiller.engine.kv_usage, self.prefiller.engine.counters.expired_pins) == (0, 1)
        assert self.decoder.serve(self.PROMPT, pull=self.pull).finish_reason == "error"

    def test_a_queued_reader_renews_the_lease(self):
        self.decoder.run_for(24)
        self.decoder.submit([1], output=500)
        sequence = self.decoder.submit(self.PROMPT, pull=self.pull)
        self.decoder.clock.run()
        assert sequence.scheduled_at > 31 and sequence.finish_reason == "length"

    @pytest.mark.parametrize("in_transfer", [False, True])
    def test_an_aborted_reader_releases_the_pin(self, in_transfer):
        if not in_transfer:
            self.decoder.submit([1], output=500)
        sequence = self.decoder.submit(self.PROMPT, pull=self.pull)
        self.decoder.run_for(1)
        self.decoder.engine.abort(sequence)
        self.decoder.run_for(7)
        assert (sequence.finish_reason, bool(self.link.bytes_sent)) == ("abort", in_transfer)
        assert self.prefiller.engine.kv_usage == self.decoder.engine.kv_usage == 0


def crowded_run(seed, stepwise):
    """Shared prefixes, aborts and split requests, on a cache too small for them."""
    rng, sequences = random.Random(seed), []
    rig = Rig(blocks=40, stepwise=stepwise, max_num_batched_tokens=64, max_num_seqs=6)
    prefiller, link = Rig(rig.clock, blocks=1000), Link(rig.clock, 1e9)
    for _ in range(80):
        rig.run_for(rng.expovariate(5))
        start = rng.randrange(5) * 1000
        prompt, pull = range(start, start + rng.randint(1, 200)), None
        if rng.random() < 0.3:
            prefill = prefiller.submit(prompt, keep_kv=True)
            rig.run_for(0.02)
            pull = Pull(prefill.pin, link)
        sequences.append(rig.submit(prompt, rng.randint(1, 200), pull=pull))
        if rng.random() < 0.2:
            rig.engine.abort(rng.choice(sequences[-5:]))
    rig.clock.run()
    assert prefiller.engine.kv_usage == prefiller.engine.counters.expired_pins == 0
    return rig, sequences


@pytest.mark.parametrize("seed", range(8))
def test_fast_forwarding_changes_nothing(seed):
    (slow, expected), (fast, sequences) = crowded_run(seed, True), crowded_run(seed, False)
    assert fast.events == slow.events
    assert fast.event_times == pytest.approx(slow.event_times)
    for sequence, twin in zip(sequences, expected, strict=True):
        assert list(sequence.token_times) == pytest.approx(list(twin.token_times))


@pytest.mark.parametrize("seed", range(8))
def test_under_pressure_everything_ends_and_events_describe_the_cache(seed):
    rig, sequences = crowded_run(seed, False)
    assert rig.engine.counters.preemptions > 0
    assert rig.engine.kv_usage == rig.engine.num_running == rig.engine.num_waiting == 0
    for sequence in sequences:
        assert sequence.finish_reason == "abort" or len(sequence.token_times) == sequence.output_length
    cached = set()
    for event in rig.events:
        match event:
            case BlocksStored(hashes, parent):
                assert cached.isdisjoint(hashes) and (parent is None or parent in cached)
                cached.update(hashes)
            case BlocksRemoved(hashes):
                assert cached.issuperset(hashes)
                cached.difference_update(hashes)
        assert len(cached) <= 40


def step_sizes(sequence):
    return list(Counter(sequence.token_times).values())


def test_a_step_gives_its_accepted_drafts_too_but_not_at_first_or_past_the_end():
    rig = Rig(speculative_config=SpeculativeConfig(4, synthetic_acceptance_length=3))
    sequence = rig.serve(range(20), output=45)
    assert step_sizes(sequence) == [1, *[3] * 14, 2]
    assert list(sequence.step_times) == rig.steps
    assert rig.serve([*range(20), *range(9000, 9045), 1]).cached_tokens == 64


@pytest.mark.parametrize(
    ("acceptance", "sizes", "mean"),
    [
        ({"synthetic_acceptance_length": 2.25}, {2, 3}, 2.25),
        ({"synthetic_acceptance_rates": (0.9, 0.5, 0.2)}, {1, 2, 3, 4}, 2.6),
    ],
)
def test_the_accepted_number_varies_about_its_mean_and_repeats(acceptance, sizes, mean):
    rig = Rig(blocks=200, speculative_config=SpeculativeConfig(3, **acceptance))
    first, second = rig.submit(range(20), 1500), rig.submit(range(20), 1500)
    rig.clock.run()
    steps = step_sizes(first)[1:-1]
    assert (set(steps), sum(steps) / len(steps)) == (sizes, pytest.approx(mean, rel=0.05))
    assert step_sizes(first) == step_sizes(second)


def test_rejected_drafts_still_take_budget_and_kv_slots():
    rejecting = SpeculativeConfig(7, synthetic_acceptance_length=1)
    rig = Rig(max_num_batched_tokens=18, speculative_config=rejecting)
    rig.submit(range(10), 200)
    rig.run_for(0.01)
    assert rig.engine.kv_usage == 2 / 64
    prefill = rig.submit(range(100, 200))
    rig.clock.run()
    assert rig.first_step(prefill) - rig.steps.index(prefill.scheduled_at) == 10


def test_speculating_sequences_all_finish_under_preemption_and_free_their_blocks():
    drafter = SpeculativeConfig(4, synthetic_acceptance_rates=(0.8, 0.6, 0.4, 0.2))
    rig, rng = Rig(blocks=16, max_num_batched_tokens=32, speculative_config=drafter), random.Random(0)
    sequences = [rig.submit(range(n, n + rng.randint(1, 60)), rng.randint(1, 190)) for n in range(40)]
    sequences.append(rig.submit(range(100), 156))
    rig.clock.run()
    assert all(len(each.token_times) == each.output_length for each in sequences)
    assert rig.engine.counters.preemptions and rig.engine.kv_usage == 0
