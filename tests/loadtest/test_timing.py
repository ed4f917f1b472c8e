"""The roofline against real kernels: Llama-3.1-8B shapes on one H100 SXM, vLLM 0.24, bf16.

The figures are NVIDIA's measurements in the PyPI package aiconfigurator-core 0.12.0 (Apache-2.0,
systems/data/h100_sxm), summed over 32 layers; the two MLP shapes are interpolated between neighbours.
The profile's efficiencies were fitted to them, so this guards the fit and does not validate it.
"""

import pytest

from kvrouter_loadtest.engine import H100, LLAMA_3_1_8B, EngineConfig, StepTimer

TIMER = StepTimer(LLAMA_3_1_8B, H100)

LINEAR_MS = {1: 5.0, 32: 5.7, 128: 5.8, 256: 6.4, 512: 9.3, 1024: 17.8, 2048: 35.9, 4096: 71.3, 8192: 154.0}
PREFILL_ATTENTION_MS = {512: 0.7, 2048: 2.8, 4096: 8.5, 8192: 29.2, 16384: 105.9}
# Batch size, context in units of 1,024 tokens, milliseconds.
DECODE_ATTENTION = [
    (1, 8, 0.6),
    (8, 2, 1.3),
    (8, 8, 3.2),
    (8, 32, 11.8),
    (32, 2, 3.2),
    (32, 8, 11.3),
    (64, 8, 22.0),
]


def near(milliseconds):
    return pytest.approx(milliseconds / 1000, rel=0.1, abs=0.0005)


@pytest.mark.parametrize(("tokens", "measured"), LINEAR_MS.items())
def test_linear_layers(tokens, measured):
    assert TIMER.linear(tokens) == near(measured)


@pytest.mark.parametrize(("tokens", "measured"), PREFILL_ATTENTION_MS.items())
def test_prefill_attention(tokens, measured):
    assert TIMER.attention(pairs=tokens**2 / 2, context_tokens=0) == near(measured)


@pytest.mark.parametrize(("batch", "context", "measured"), DECODE_ATTENTION)
def test_decode_attention(batch, context, measured):
    assert TIMER.attention(pairs=0, context_tokens=batch * context * 1024) == near(measured)


def test_sizes():
    assert LLAMA_3_1_8B.kv_bytes_per_token * 8192 == 2**30
    assert LLAMA_3_1_8B.weight_bytes == pytest.approx(2 * 8.03e9, rel=0.001)
    assert 400_000 < EngineConfig().num_blocks * EngineConfig().block_size < 450_000
