"""vLLM's own Mooncake connector, for its CPU build. The workers import this, and the tests do not."""

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import MooncakeConnector

__all__ = ["MooncakeConnector"]

# The connector asks which GPU it is on, only to bind its threads to it. With no GPU, the question raises.
torch.accelerator.current_device_index = lambda: 0
