"""The roofline against real kernels, in bf16, summed over a model's layers.

The figures are NVIDIA's measurements in the PyPI package aiconfigurator-core 0.12.0 (Apache-2.0), of
vLLM 0.24 (0.14 on the A100). Matrix shapes that it lacks are interpolated between their neighbours.
Each GPU's efficiencies were fitted to its Llama-3.1-8B figures. Only the Qwen3-32B ones are held out.
"""

from kvrouter_loadtest.engine import GPUS, MODELS, StepTimer

STEP_TOKENS = (1, 32, 128, 256, 512, 1024, 2048, 4096, 8192)
PROMPT_TOKENS = (512, 2048, 4096, 8192, 16384)
# Batch size, and context in units of 1,024 tokens. The A100 lacks the last.
DECODE_BATCHES = ((1, 8), (8, 2), (8, 8), (8, 32), (32, 2), (32, 8), (64, 8))
KINDS = ("linear layers", "prefill attention", "decode attention")
# Milliseconds of each kind, by model, GPU and tensor-parallel size.
MEASURED = {
    ("Llama-3.1-8B", "H100", 1): (
        (5.0, 5.7, 5.8, 6.4, 9.3, 17.8, 35.9, 71.3, 154.0),
        (0.7, 2.8, 8.5, 29.2, 105.9),
        (0.6, 1.3, 3.2, 11.8, 3.2, 11.3, 22.0),
    ),
    ("Llama-3.1-8B", "H200", 1): (
        (3.9, 4.3, 4.4, 5.5, 9.1, 18.0, 39.2, 78.0, 158.5),
        (0.7, 2.8, 8.6, 30.0, 107.9),
        (0.6, 1.0, 2.7, 8.7, 2.5, 8.6, 15.7),
    ),
    ("Llama-3.1-8B", "B200", 1): (
        (2.7, 2.7, 2.9, 3.4, 4.9, 8.9, 17.8, 37.2, 72.5),
        (0.6, 2.1, 5.3, 16.4, 56.6),
        (0.4, 0.4, 1.5, 5.0, 1.5, 5.0, 9.9),
    ),
    ("Llama-3.1-8B", "A100-80GB", 1): (
        (9.7, 9.9, 11.6, 17.0, 29.7, 55.6, 106.2, 212.0, 429.8),
        (1.3, 8.7, 28.8, 99.8, 400.2),
        (1.3, 2.1, 6.0, 20.8, 7.5, 26.1),
    ),
    ("Llama-3.1-8B", "L40S", 1): (
        (19.8, 22.4, 23.3, 26.0, 30.7, 57.6, 124.8, 275.6, 518.9),
        (0.9, 9.5, 24.8, 95.8, 378.4),
        (0.9, 1.4, 13.7, 53.5, 13.7, 53.5, 95.1),
    ),
    ("Qwen3-32B", "H100", 2): (
        (11.1, 12.6, 13.3, 14.7, 20.9, 39.5, 78.9, 168.2, 349.0),
        (1.4, 5.3, 17.0, 56.9, 218.6),
        (1.1, 1.1, 3.8, 11.9, 3.7, 11.8, 22.7),
    ),
}
# Below this, a kernel's launch decides its time, and an error is small beside the step.
LONG_MS = 5.0


def compare(model: str, gpu: str, gpus: int) -> list[list[tuple[float, float]]]:
    """Modelled and measured milliseconds, for each kind."""
    timer = StepTimer(MODELS[model], GPUS[gpu], gpus)
    modelled = (
        [timer.linear(tokens) for tokens in STEP_TOKENS],
        [timer.attention(tokens**2 / 2, 0) for tokens in PROMPT_TOKENS],
        [timer.attention(0, batch * context * 1024) for batch, context in DECODE_BATCHES],
    )
    return [
        [(1000 * seconds, measured) for seconds, measured in zip(ours, theirs, strict=False)]
        for ours, theirs in zip(modelled, MEASURED[model, gpu, gpus], strict=True)
    ]


def main() -> None:
    print(f"The worst error of sums of {LONG_MS:g} ms or more, and of shorter ones:")
    for model, gpu, gpus in MEASURED:
        kinds = compare(model, gpu, gpus)
        cells = [
            f"{name} {max((a / b - 1 for a, b in pairs if b >= LONG_MS), key=abs):+.0%}"
            for name, pairs in zip(KINDS, kinds, strict=True)
        ]
        short = max((a - b for pairs in kinds for a, b in pairs if b < LONG_MS), key=abs)
        print(f"{model} on {gpus} x {gpu}: {', '.join(cells)}; shorter {short:+.1f} ms")


if __name__ == "__main__":
    main()
