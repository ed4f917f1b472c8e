"""The router's predicted hits and its slices, beside vLLM's own scheduler, for each kind of cache."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest

from kvrouter import SLO, Warm
from kvrouter.fleet.entry import Entry, Role
from kvrouter.fleet.flight import Leg
from kvrouter.fleet.worker import Worker
from kvrouter.scheduling.placement import close_plan, open_plan
from kvrouter.scheduling.request import QueuedRequest
from kvrouter.vllm.kv_events import Medium, decode_batch
from kvrouter.vllm.metrics import read_metrics
from tests.real_vllm.workers import vllm_python
from tests.support.stage import prompt_of

FULL = ("full", 16)
WINDOW = ("window", 16, 64)
MAMBA = ("mamba", 16)
# Each model's kind, and its cache groups.
MODELS = {
    "dense": ("full", [FULL]),
    "like gpt-oss": ("sliding window", [WINDOW, FULL]),
    "like Gemma 3": ("sliding window", [("window", 16, 100)] * 3 + [FULL]),
    "like Gemma 4": ("sliding window", [WINDOW, ("full", 32)]),
    "like Qwen3-Next": ("recurrent", [MAMBA, MAMBA, MAMBA, FULL]),
    "attention first": ("recurrent", [FULL, MAMBA]),
    "all three": ("recurrent", [MAMBA, FULL, WINDOW]),
}
WITHOUT_FULL_ATTENTION = {
    "only Mamba": ("recurrent", [MAMBA]),
    "only a window": ("sliding window", [WINDOW]),
    "only a long window": ("sliding window", [("window", 16, 512)]),
}
POOL_BLOCKS = 300
REQUESTS = 300
LONGEST_PROMPT = 700


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    (model / "config.json").write_text('{"architectures": ["LlamaForCausalLM"], "model_type": "llama"}')
    reading, writing = os.pipe()
    command = [vllm_python(), Path(__file__).with_name("cache_oracle.py"), str(writing), model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[writing], text=True) as process:
        os.close(writing)
        with open(reading) as replies:

            def ask(**order):
                print(json.dumps(order), file=process.stdin, flush=True)
                return json.loads(replies.readline())

            yield ask
            process.kill()


class Followed:
    """A new engine, and the router's worker that follows it."""

    def __init__(self, ask, groups, retention=0, blocks=POOL_BLOCKS, offload=None):
        self.ask = ask
        self.worker = Worker(Entry("w", Role.ANY), lambda: 0.0)
        labels = ask(groups=groups, blocks=blocks, retention=retention, offload=offload)
        spelled = ",".join(f'{name}="{value}"' for name, value in labels.items())
        report = read_metrics(f"vllm:cache_config_info{{{spelled}}} 1\n".encode())
        self.worker.cache.describe("m", report.block_size, report.capacity_tokens, 1.0)
        self.worker.cache.describe_layout(report.cache_kind, report.pool_blocks)

    def run(self, tokens, max_tokens, salt=""):
        reply = self.ask(prompt=tokens, max_tokens=max_tokens, salt=salt or None)
        for batch in reply["batches"]:
            for event in decode_batch(0, bytes.fromhex(batch)).events:
                self.worker.cache.apply(event)
        return reply

    def serve(self, tokens, max_tokens=1, salt=""):
        flight = self.worker.open(None, prompt_of(tokens, salt=salt), Leg.WHOLE, streamed=True, timed=False)
        reply = self.run(tokens, max_tokens, salt)
        self.worker.close(flight, True)
        self.worker.cache.expire(0.0)
        return reply


def text(rng, length):
    return [rng.randrange(10, 30_000) for _ in range(length)]


def next_prompt(rng, systems, history):
    """A new conversation, or one that is continued, sent again or edited."""
    roll = rng.random()
    if roll < 0.25 or not history:
        return rng.choice(systems) + text(rng, rng.randint(1, 150))
    prompt, answer = rng.choice(history[-12:])
    if roll < 0.35:
        return prompt
    if roll < 0.55 or len(prompt) > LONGEST_PROMPT:
        return prompt[: rng.randint(1, min(len(prompt), LONGEST_PROMPT))] + text(rng, rng.randint(0, 60))
    return prompt + answer + text(rng, rng.randint(1, 100))


def predicted_and_real_hits(engine, seed):
    rng = random.Random(seed)
    systems = [text(rng, length) for length in (0, 40, 128, 300)]
    history = []
    predicted = []
    real = []
    for _ in range(REQUESTS):
        tokens = next_prompt(rng, systems, history)
        predicted.append(engine.worker.cache.cached_tokens(prompt_of(tokens)))
        reply = engine.serve(tokens, rng.choice([1, 3, 20]))
        real.append(reply["hit"])
        history.append((tokens, reply["answer"]))
    return predicted, real


# By default vLLM keeps few checkpoints. It can also keep one at an interval, or all as it once did.
CASES = [(name, 0) for name in MODELS] + [
    (name, retention) for name in ("like gpt-oss", "like Qwen3-Next") for retention in (128, None)
]


@pytest.mark.parametrize(("name", "retention"), CASES)
def test_predicted_hits_are_the_engines(ask, name, retention):
    kind, groups = MODELS[name]
    engine = Followed(ask, groups, retention)
    cache = engine.worker.cache
    predicted, real = predicted_and_real_hits(engine, name)
    assert predicted == real
    assert cache.kind == kind
    assert sum(hit > 0 for hit in real) > REQUESTS / 3
    assert cache.counts["removed"] > POOL_BLOCKS


SMALL_POOL_BLOCKS = 80
TIER_BLOCKS = 240
OFFLOADING = {"connector": "OffloadingConnector", "blocks": TIER_BLOCKS}
TIERS = {
    "placeholders": OFFLOADING,
    "placeholders of chunks": OFFLOADING | {"blocks_per_chunk": 4},
    "described blocks": OFFLOADING | {"self_describing_kv_events": True},
    "described chunks": OFFLOADING | {"self_describing_kv_events": True, "blocks_per_chunk": 3},
    "ARC": OFFLOADING | {"eviction_policy": "arc"},
    "a threshold": OFFLOADING | {"store_threshold": 2},
    "answers too": OFFLOADING | {"offload_prompt_only": False, "blocks_per_chunk": 2},
    "simple": {"connector": "SimpleCPUOffloadConnector", "blocks": TIER_BLOCKS},
}


def hits_with_a_tier(engine, seed):
    """The predicted hit and the engine's reply, for each request of two tenants who send the same texts."""
    rng = random.Random(seed)
    systems = [text(rng, length) for length in (0, 40, 128, 300)]
    history = []
    for _ in range(REQUESTS):
        tokens = next_prompt(rng, systems, history)
        salt = rng.choice(["", "", "a tenant"])
        hit = engine.worker.cache.match(prompt_of(tokens, salt=salt))
        reply = engine.serve(tokens, rng.choice([1, 3, 20]), salt)
        history.append((tokens, reply["answer"]))
        yield hit, reply


@pytest.mark.parametrize("name", TIERS)
def test_predicted_hits_in_a_tier_are_the_engines(ask, name):
    engine = Followed(ask, [FULL], blocks=SMALL_POOL_BLOCKS, offload=TIERS[name])
    lookups = 0
    gpu_hits = 0
    loads = 0
    misplaced = 0
    for hit, reply in hits_with_a_tier(engine, name):
        # Of a prompt that it loads whole, the engine computes one token again, and not a block.
        assert hit.total == reply["hit"] // 16 * 16
        misplaced += hit.gpu != reply["gpu_hit"]
        loads += hit.cpu > 0
        lookups += reply["lookups"]
        gpu_hits += reply["gpu_hit"]
        assert engine.worker.audit.take_counters(lookups, gpu_hits, 0.0) is None
    # The simple connector frees copied blocks head first, which leaves holes in the GPU's chains.
    assert misplaced <= (REQUESTS / 50 if name == "simple" else 0)
    assert loads > REQUESTS / 10
    assert engine.worker.cache.offload.size_blocks(Medium.CPU) == pytest.approx(TIER_BLOCKS, abs=1)


@pytest.mark.parametrize("name", ["like gpt-oss", "attention first"])
def test_no_hit_is_predicted_that_a_hybrid_model_with_a_tier_lacks(ask, name):
    engine = Followed(ask, MODELS[name][1], blocks=150, offload=OFFLOADING | {"blocks": 400})
    for hit, reply in hits_with_a_tier(engine, name):
        assert hit.total <= reply["hit"]
    assert engine.worker.cache.sizes()["cpu"]


@pytest.mark.parametrize("name", WITHOUT_FULL_ATTENTION)
def test_a_model_without_full_attention_is_modelled_closely(ask, name):
    """Its events cannot be placed, so evictions are only guessed. This cache is large enough to have none."""
    kind, groups = WITHOUT_FULL_ATTENTION[name]
    engine = Followed(ask, groups, blocks=5000)
    predicted, real = predicted_and_real_hits(engine, name)
    error = sum(abs(ours - theirs) for ours, theirs in zip(predicted, real, strict=True))
    assert engine.worker.cache.kind == kind
    assert error < 0.05 * sum(real)


@pytest.mark.parametrize("name", MODELS | WITHOUT_FULL_ATTENTION)
def test_each_slice_begins_where_the_last_one_ended(ask, name):
    _, groups = (MODELS | WITHOUT_FULL_ATTENTION)[name]
    engine = Followed(ask, groups)
    worker = engine.worker
    rng = random.Random(name)
    engine.serve(text(rng, 40))  # its events show the kind of cache
    for _ in range(10):
        tokens = text(rng, rng.randint(600, 900))
        request = QueuedRequest("m", prompt_of(tokens), 0.0, SLO(), plain=True, workers=[worker])
        warmed = 0
        for _ in range(3):
            seconds = worker.prefill_seconds(request) * rng.choice([0, 0.2, 0.6])
            end = worker.prefix_within(request, seconds)
            assert end > warmed
            plan = open_plan(request, Warm(request, worker, end))
            assert worker.cached_tokens(request) == end  # as soon as it is sent
            assert engine.run(tokens[: plan.prefill.flight.prompt_tokens], 1)["hit"] == warmed
            close_plan(plan, True)
            warmed = end
        assert worker.cached_tokens(request) == warmed
        assert engine.serve(tokens)["hit"] == warmed
