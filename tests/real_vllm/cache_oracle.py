"""vLLM's own scheduler and KV cache, without weights. vLLM's Python runs this.

A line of JSON starts an engine or runs a request on it. The reply has its sizes, or the hit and the events.
"""

import json
import sys
from itertools import count

import msgspec
import torch
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVEventsConfig,
    KVTransferConfig,
    ModelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import (
    FullAttentionSpec,
    KVCacheConfig,
    KVCacheGroupSpec,
    KVCacheTensor,
    MambaSpec,
    SlidingWindowSpec,
)
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadMetadata, SimpleCPUOffloadWorkerMetadata
from vllm.v1.structured_output import StructuredOutputManager

CONTEXT = 1024
STEP_BUDGET = 256
ANSWER_TOKEN = 7
BLOCK_BYTES = 1 << 16
MAX_STEPS = 1000


def spec_of(kind, block_size, window=None):
    if kind == "mamba":
        return MambaSpec(
            block_size=block_size, shapes=((1, 1),), dtypes=(torch.float32,), mamba_cache_mode="align"
        )
    shape = {"block_size": block_size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if kind == "window":
        return SlidingWindowSpec(sliding_window=window, **shape)
    return FullAttentionSpec(**shape)


def config_of(model, groups, blocks, retention):
    scheduling = SchedulerConfig(
        max_num_seqs=4,
        max_num_batched_tokens=STEP_BUDGET,
        max_model_len=CONTEXT,
        is_encoder_decoder=False,
        async_scheduling=False,
    )
    config = VllmConfig(
        model_config=model,
        scheduler_config=scheduling,
        cache_config=CacheConfig(enable_prefix_caching=True),
        device_config=DeviceConfig("cpu"),
    )
    config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    cache = config.cache_config
    cache.block_size = min(group[1] for group in groups)
    cache.num_gpu_blocks = blocks
    cache.prefix_cache_retention_interval = retention
    if any(group[0] == "mamba" for group in groups):
        cache.mamba_cache_mode = "align"
    return config


def offloading_config(connector, blocks, **extra):
    extra["cpu_bytes_to_use"] = blocks * BLOCK_BYTES
    return KVTransferConfig(kv_connector=connector, kv_role="kv_both", kv_connector_extra_config=extra)


def finished_transfers(jobs):
    """In place of a connector's worker side, which needs a GPU: each copy ends in the step that began it."""
    output = KVConnectorOutput()
    if isinstance(jobs, SimpleCPUOffloadMetadata):
        output.finished_recving = set(jobs.load_event_to_reqs.get(jobs.load_event, ()))
        if jobs.store_event >= 0:
            output.kv_connector_worker_meta = SimpleCPUOffloadWorkerMetadata({jobs.store_event: 1})
    else:
        output.finished_recving = {job.req_id for job in jobs.load_jobs.values()}
        completed = dict.fromkeys([*jobs.load_jobs, *jobs.store_jobs], 1)
        output.kv_connector_worker_meta = OffloadingWorkerMetadata(completed)
    return output


class Engine:
    def __init__(self, model, groups, blocks, retention, offload):
        config = config_of(model, groups, blocks, retention)
        specs = [KVCacheGroupSpec([f"layer{n}"], spec_of(*group)) for n, group in enumerate(groups)]
        layout = KVCacheConfig(blocks, [], specs)
        if offload:
            config.kv_transfer_config = offloading_config(**offload)
            layout.kv_cache_tensors = [KVCacheTensor(blocks * BLOCK_BYTES, ["layer0"], 0, BLOCK_BYTES)]
        layout.prefix_cache_retention_interval = retention
        kv_cache_utils.update_kv_cache_capacity(config, layout)
        block_size, hash_size = kv_cache_utils.resolve_kv_cache_block_sizes(layout, config)
        self.scheduler = Scheduler(
            config,
            layout,
            StructuredOutputManager(config),
            block_size=block_size,
            hash_block_size=hash_size,
            log_stats=True,
        )
        self.scheduler.kv_event_publisher = self
        self.hasher = kv_cache_utils.get_request_block_hasher(hash_size, sha256)
        self.labels = config.cache_config.metrics_info()
        self.numbers = count()
        self.batches = []

    def publish(self, batch):
        self.batches.append(msgspec.msgpack.encode(batch).hex())

    def run(self, prompt, max_tokens, salt):
        name = str(next(self.numbers))
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        request = Request(name, prompt, sampling, None, cache_salt=salt, block_hasher=self.hasher)
        self.scheduler.add_request(request)
        self.batches = []
        self.counters = {"lookups": 0, "gpu_hit": 0}
        hit = None
        for _ in range(MAX_STEPS):
            step = self.step(request)
            if hit is None and step.scheduled_new_reqs:
                hit = step.scheduled_new_reqs[0].num_computed_tokens
            if request.is_finished():
                break
        assert request.is_finished(), "the request does not fit in the cache"
        if self.scheduler.connector:
            self.step(request)  # it stores the rest, and lets go of its blocks
        answer = list(request.output_token_ids)
        return {"hit": hit, "answer": answer, "batches": self.batches, **self.counters}

    def step(self, request):
        step = self.scheduler.schedule()
        output = ModelRunnerOutput(req_ids=[], req_id_to_index={}, sampled_token_ids=[])
        if step.total_num_scheduled_tokens:
            sampled = []
            if request.num_computed_tokens >= request.num_prompt_tokens:
                sampled.append(ANSWER_TOKEN)
            name = request.request_id
            output = ModelRunnerOutput(req_ids=[name], req_id_to_index={name: 0}, sampled_token_ids=[sampled])
        if self.scheduler.connector:
            output.kv_connector_output = finished_transfers(step.kv_connector_metadata)
        for outputs in self.scheduler.update_from_output(step, output).values():
            if stats := outputs.scheduler_stats:
                self.counters["lookups"] += stats.prefix_cache_stats.queries
                self.counters["gpu_hit"] += stats.prefix_cache_stats.hits
        return step


def main(model_folder, output):
    kv_cache_utils.init_none_hash(sha256)
    model = ModelConfig(model_folder, skip_tokenizer_init=True, dtype="float32", max_model_len=CONTEXT)
    engine = None
    for line in sys.stdin:
        order = json.loads(line)
        if "groups" in order:
            engine = Engine(model, **order)
            reply = engine.labels
        else:
            reply = engine.run(**order)
        print(json.dumps(reply), file=output, flush=True)


if __name__ == "__main__":
    with open(int(sys.argv[1]), "w") as pipe:  # vLLM logs to the standard output
        main(sys.argv[2], pipe)
