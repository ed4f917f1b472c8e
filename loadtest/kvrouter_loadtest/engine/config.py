"""An engine's settings. Names and defaults are vLLM's, for a GPU of 80 GB."""

from dataclasses import dataclass

from kvrouter_loadtest.engine.timing import H100, LLAMA_3_1_8B, GpuProfile, ModelProfile

# vLLM claims 90% of the GPU and keeps some of it for activations and CUDA graphs.
_USABLE_MEMORY = 0.85


@dataclass(frozen=True, slots=True)
class EngineConfig:
    model: ModelProfile = LLAMA_3_1_8B
    gpu: GpuProfile = H100
    block_size: int = 64
    # None: the memory that the weights leave.
    cache_tokens: int | None = None
    max_num_batched_tokens: int = 8192
    max_num_seqs: int = 1024
    kv_lease_seconds: float = 30.0

    @property
    def num_blocks(self) -> int:
        tokens = self.cache_tokens
        if tokens is None:
            spare = self.gpu.memory_bytes * _USABLE_MEMORY - self.model.weight_bytes
            tokens = int(spare / self.model.kv_bytes_per_token)
        return tokens // self.block_size

    @property
    def max_model_len(self) -> int:
        """Capped by the cache, so that any one sequence can finish."""
        return min(self.model.max_model_len, self.num_blocks * self.block_size)
