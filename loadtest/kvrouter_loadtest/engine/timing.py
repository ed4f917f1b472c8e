"""How long a worker takes over one engine step: a roofline for each kind of kernel."""

from dataclasses import dataclass

from kvrouter_loadtest.engine.profiles import TENSOR_PARALLEL_SIZES, GpuProfile, ModelProfile


@dataclass(frozen=True, slots=True)
class StepCosts:
    """Seconds, summed over the layers: worked out by `step_costs`, or fitted to a live worker."""

    per_step: float
    # The linear layers take about the longer of these two.
    weight_read: float
    linear_per_token: float
    other_per_token: float
    # Prefill computes query-key pairs; decode reads the KV of its context.
    per_pair: float
    per_context_token: float
    # Not known from shapes: only a fit sets it.
    per_sequence: float = 0.0

    def linear(self, tokens: int) -> float:
        # A 4-norm in place of max(): real kernels round the roofline's corner.
        return float((self.weight_read**4 + (self.linear_per_token * tokens) ** 4) ** 0.25)

    def step(self, tokens: int, pairs: float, context_tokens: int, sequences: int = 0) -> float:
        attention = self.per_pair * pairs + self.per_context_token * context_tokens
        rest = self.per_step + self.other_per_token * tokens + self.per_sequence * sequences
        return self.linear(tokens) + attention + rest


def step_costs(model: ModelProfile, gpu: GpuProfile, gpus: int = 1) -> StepCosts:
    """Tensor parallelism divides the weights and heads, and adds two all-reduces a layer."""
    bandwidth = gpu.bytes_per_second * gpu.weight_read_efficiency
    per_step = gpu.host_seconds + model.layers * gpu.attention_launch_seconds
    per_step += model.embedding_bytes / gpus / bandwidth
    # Norms, rotary embedding and the activation only read and write activations. Every GPU does the norms.
    activations = model.layers * (10 * model.hidden_size + 3 * model.intermediate_size / gpus)
    other_per_token = activations * model.value_bytes / bandwidth
    if gpus > 1:
        rate = gpu.all_reduce_bytes_per_second[TENSOR_PARALLEL_SIZES.index(gpus) - 1]
        per_step += 2 * model.layers * gpu.all_reduce_launch_seconds
        other_per_token += 2 * model.layers * model.hidden_size * model.value_bytes / rate
    pair_flops = 4 * model.layers * model.heads * model.head_dim
    kv_bandwidth = gpu.bytes_per_second * gpu.decode_attention_efficiency
    return StepCosts(
        per_step=per_step,
        weight_read=model.linear_parameters * model.value_bytes / gpus / bandwidth,
        linear_per_token=2 * model.linear_parameters / gpus / (gpu.flops * gpu.linear_efficiency),
        other_per_token=other_per_token,
        per_pair=pair_flops / gpus / (gpu.flops * gpu.prefill_attention_efficiency),
        per_context_token=model.kv_bytes_per_gpu(gpus) / kv_bandwidth,
    )


class StepTimer:
    """A step's kernels, as profilers group them. All results are seconds, summed over the layers."""

    def __init__(self, model: ModelProfile, gpu: GpuProfile, gpus: int = 1) -> None:
        self._costs = costs = step_costs(model, gpu, gpus)
        self._launch = model.layers * gpu.attention_launch_seconds
        self.linear = costs.linear
        self.step = costs.step
        self.per_context_token = costs.per_context_token

    def attention(self, pairs: float, context_tokens: int) -> float:
        return self._launch + self._costs.per_pair * pairs + self.per_context_token * context_tokens
