import argparse
import json
import math

import pytest

from kvrouter.errors import InputError
from kvrouter_loadtest.trace import read_trace
from kvrouter_loadtest.workload import Session, Turn
from kvrouter_loadtest.workload_options import add_workload_options, workload_from


def line(timestamp=0, input_length=600, hash_ids=(1, 2), **fields):
    request = {"timestamp": timestamp, "input_length": input_length, "output_length": 5, "hash_ids": hash_ids}
    return json.dumps(request | fields)


@pytest.fixture
def trace(tmp_path):
    def write(*lines, encoding="utf-8", ending="\n"):
        path = tmp_path / "trace.jsonl"
        path.write_bytes(ending.join(lines).encode(encoding))
        return path

    return write


def chosen(*flags, rate=None):
    parser = argparse.ArgumentParser()
    add_workload_options(parser)
    return workload_from(parser.parse_args(map(str, flags)), rate)


def test_lines_are_sorted_and_sessions_keep_their_gaps(trace):
    path = trace(line(9500, session="a"), line(8000), line(7000, session="a"), line(8000, output_length=0))
    assert read_trace(path).workload().sessions == (
        Session(0, (Turn(600, 5, (1, 2)), Turn(600, 5, (1, 2), 2.5))),
        Session(1, (Turn(600, 5, (1, 2)),)),
        Session(1, (Turn(600, 1, (1, 2)),)),
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\r\n", "\r", " \n\n"])
def test_a_file_reads_the_same_however_it_was_saved(trace, encoding, ending):
    saved = read_trace(trace(line(0, 600.0), line("1", note="é"), "", encoding=encoding, ending=ending))
    assert saved == read_trace(trace(line(0), line(1)))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (line()[:-5], "truncated"),
        ("timestamp,input_length", "one JSON object on each line"),
        ("[1]", "Expected `object`"),
        ('{"timestamp": 0}', "input_length"),
        (line(input_length=0), "input_length"),
        (line(input_length=600.5), "input_length"),
        (line(output_length=-1), "output_length"),
        (line(timestamp="nan"), "timestamp"),
        (line(hash_ids=[1, None]), r"hash_ids\[1\]"),
        (line(hash_ids=[1, 2, 3]), "600 tokens need 2 hash_ids in blocks of 512, not 3$"),
    ],
)
def test_a_bad_line_is_named_by_its_number(trace, bad, cause):
    with pytest.raises(InputError, match=f"line 3: .*{cause}"):
        read_trace(trace(line(input_length=1024), "", bad, line()))


def test_a_missing_or_empty_file_is_named(trace, tmp_path):
    with pytest.raises(InputError, match="nothing: No such file"):
        read_trace(tmp_path / "nothing")
    with pytest.raises(InputError, match="has no requests"):
        read_trace(trace("", ""))


@pytest.mark.parametrize("size", [16, 100, 2048])
def test_the_block_size_that_fits_is_suggested(trace, size):
    path = trace(*(line(0, length, list(range(math.ceil(length / size)))) for length in (1500, 5003, 40_000)))
    with pytest.raises(InputError, match=f"line 1: .*--trace-block-size {size}$"):
        chosen("--trace", path)
    assert chosen("--trace", path, "--trace-block-size", size).block_size == size


@pytest.mark.parametrize("ids", [(5, 6), (5, 5 + 2**48), (-1, 2**48 - 1), (2**64 + 1, 1)])
def test_prompts_differ_where_ids_differ_or_are_missing(trace, ids):
    workload = read_trace(trace(*(line(hash_ids=[id_]) for id_ in (*ids, ids[0])))).workload()
    first, other, again = (workload.prompt(session.turns[0]) for session in workload.sessions)
    assert len(first) == 600 * 4
    assert first[:16] != other[:16]
    assert first[:2048] == again[:2048] and first[2048:2064] != again[2048:2064]


def test_a_trace_that_starts_at_once_is_spread_out_for_a_rate(trace):
    path = trace(*[line(5000)] * 4)
    assert [session.start for session in chosen("--trace", path).sessions] == [0] * 4
    assert [session.start for session in chosen("--trace", path, rate=4 / 3).sessions] == [0, 1, 2, 3]


def test_a_duration_cuts_a_trace_and_keeps_the_rate_asked_for(trace):
    path = trace(*(line(1000 * second**2) for second in range(20)))
    assert chosen("--trace", path, "--duration", 10).requests == 4
    cut = chosen("--trace", path, "--duration", 5, rate=2)
    assert (cut.requests, cut.rate, cut.sessions[-1].start) == pytest.approx((10, 2, 5))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--input-length", 5], "--input-length needs --workload random"),
        (["--trace-block-size", 5], "needs --trace"),
        (["--trace", "x", "--arrivals", "bursty"], "--arrivals needs a generated"),
        (["--duration", 1e9], "over the limit"),
    ],
)
def test_flags_that_cannot_work_are_errors(flags, cause):
    with pytest.raises(InputError, match=cause):
        chosen(*flags)


def test_the_default_is_chat_and_random_prompts_take_lengths():
    assert chosen() == chosen("--workload", "Chat") != chosen("--seed", 1)
    workload = chosen("--workload", "random", "--input-length", 700, "--output-length", 3)
    turns = [session.turns[0] for session in workload.sessions]
    assert {(len(workload.prompt(turn)) // 4, turn.output_length) for turn in turns} == {(700, 3)}
