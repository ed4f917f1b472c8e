"""How long a GPU takes over one engine step: a roofline for each kind of kernel."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ModelProfile:
    """The shapes of a dense transformer with grouped-query attention and a gated MLP."""

    name: str
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_model_len: int
    value_bytes: int = 2

    @property
    def linear_parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.layers * self.hidden_size * (attention + 3 * self.intermediate_size)

    @property
    def embedding_bytes(self) -> int:
        return self.vocab_size * self.hidden_size * self.value_bytes

    @property
    def weight_bytes(self) -> int:
        return self.linear_parameters * self.value_bytes + 2 * self.embedding_bytes

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * self.value_bytes


@dataclass(frozen=True, slots=True)
class GpuProfile:
    """Data-sheet peaks, and the share of them that each kind of kernel reaches.

    The shares and the launch time are fitted to kernels measured on an H100. `host_seconds` is an estimate.
    """

    name: str
    flops: float
    bytes_per_second: float
    memory_bytes: float
    linear_efficiency: float = 0.78
    prefill_attention_efficiency: float = 0.62
    decode_attention_efficiency: float = 0.94
    attention_launch_seconds: float = 17e-6
    host_seconds: float = 1e-3


LLAMA_3_1_8B = ModelProfile("Llama-3.1-8B", 32, 4096, 14336, 32, 8, 128, 128256, max_model_len=131072)
H100 = GpuProfile("H100", flops=989e12, bytes_per_second=3.35e12, memory_bytes=80 * 2**30)


class StepTimer:
    """All results are seconds, summed over the layers."""

    def __init__(self, model: ModelProfile, gpu: GpuProfile) -> None:
        bandwidth = gpu.bytes_per_second * gpu.linear_efficiency
        self._weight_read = model.linear_parameters * model.value_bytes / bandwidth
        self._linear_per_token = 2 * model.linear_parameters / (gpu.flops * gpu.linear_efficiency)
        self._launch = model.layers * gpu.attention_launch_seconds
        pair_flops = 4 * model.layers * model.heads * model.head_dim
        self._per_pair = pair_flops / (gpu.flops * gpu.prefill_attention_efficiency)
        kv_bandwidth = gpu.bytes_per_second * gpu.decode_attention_efficiency
        self.per_context_token = model.kv_bytes_per_token / kv_bandwidth
        self._per_step = gpu.host_seconds + model.embedding_bytes / bandwidth
        # Norms, rotary embedding and the activation only read and write activations.
        activations = model.layers * (10 * model.hidden_size + 3 * model.intermediate_size)
        self._elementwise_per_token = activations * model.value_bytes / bandwidth

    def linear(self, tokens: int) -> float:
        # A 4-norm in place of max(): real kernels round the roofline's corner.
        return float((self._weight_read**4 + (self._linear_per_token * tokens) ** 4) ** 0.25)

    def attention(self, pairs: float, context_tokens: int) -> float:
        """Prefill computes query-key `pairs`; decode reads the KV of `context_tokens`."""
        return self._launch + self._per_pair * pairs + self.per_context_token * context_tokens

    def step(self, tokens: int, pairs: float, context_tokens: int) -> float:
        rest = self._per_step + self._elementwise_per_token * tokens
        return self.linear(tokens) + self.attention(pairs, context_tokens) + rest
