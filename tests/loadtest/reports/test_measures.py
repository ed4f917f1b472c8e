import math

from kvrouter_loadtest.reports.measures import Outcome, Slo, Spread, summarize


def test_tpot_counts_tokens_and_itl_counts_gaps():
    outcome = Outcome(arrival=1, token_times=[3, 4, 7], output_tokens=5)
    assert (outcome.ttft, list(outcome.itls), outcome.tpot, outcome.latency) == (2, [1, 3], 1, 6)


def test_slow_failed_and_refused_requests_are_misses():
    outcomes = [
        Outcome(0, [1, 2], prompt_tokens=100, cached_tokens=100, output_tokens=2),
        Outcome(0, [1], prompt_tokens=100, output_tokens=1),
        Outcome(0, [2, 3], prompt_tokens=100, output_tokens=2),
        Outcome(0, [1, 5], prompt_tokens=100, output_tokens=2),
        Outcome(0, [1, 2], prompt_tokens=100, output_tokens=2, error="stream cut short"),
        Outcome(0, error="HTTP 429"),
    ]
    summary = summarize(outcomes, Slo(ttft=1, tpot=1), duration=4)
    assert (summary.offered, summary.failed, summary.attainment, summary.goodput) == (6, 2, 2 / 6, 0.5)
    assert (summary.hit_rate, summary.requests_per_second, summary.tpot.mean) == (0.25, 1, 2)


def test_the_ttft_target_can_grow_with_the_prompt():
    slo = Slo(ttft=1, ttft_per_token=0.01)
    assert [slo.met_by(Outcome(0, [2], prompt_tokens=tokens)) for tokens in (99, 100)] == [False, True]


def test_one_gap_in_a_hundred_may_pass_the_itl_target():
    slo = Slo(itl=1)
    assert [slo.met_by(Outcome(0, [0, *range(5, 5 + gaps)])) for gaps in (99, 100)] == [False, True]


def test_rates_span_the_first_arrival_to_the_last_token():
    assert summarize([Outcome(1, error="HTTP 429"), Outcome(2, [3, 5])], Slo()).goodput == 1 / 4


def test_percentiles_are_nearest_rank():
    assert Spread.of(range(100, 0, -1)) == Spread(mean=50.5, p50=50, p90=90, p99=99)


def test_an_empty_run_has_no_latencies():
    summary = summarize([], Slo(), duration=1)
    assert summary.goodput == 0 and math.isnan(summary.ttft.p50)
