"""The NIXL pull handshake: `kv_transfer_params` as names for the pins of one fleet."""

from uuid import uuid4

from kvrouter.blocks import TOKEN_BYTES
from kvrouter_loadtest.emulator.protocol import TransferParams
from kvrouter_loadtest.engine import Link, Pull, Sequence


class SideChannel:
    """Shared by a fleet's workers, in place of NIXL's sockets."""

    def __init__(self) -> None:
        # Released pins are swept at each offer, and held ones are bounded by the workers' KV memory.
        self._offers: dict[tuple[str | None, str | None], Sequence] = {}

    def offer(self, engine_id: str, prefill: Sequence) -> dict[str, object]:
        """The parameters with which a decoder can pull this finished prefill."""
        self._offers = {key: held for key, held in self._offers.items() if held.pin and held.pin.held}
        request_id = uuid4().hex
        self._offers[engine_id, request_id] = prefill
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [list(range(prefill.blocks))],
            "remote_engine_id": engine_id,
            "remote_request_id": request_id,
            "remote_host": "127.0.0.1",
            "remote_port": 0,
            "tp_size": 1,
            "remote_num_tokens": prefill.prompt_length,
            "remote_prefill_cached_tokens": prefill.cached_tokens,
        }

    def take(self, params: TransferParams, prompt: bytes, link: Link) -> Pull | None:
        """None for an unknown or used handle, or another prompt's: vLLM might answer from the wrong KV."""
        prefill = self._offers.pop((params.remote_engine_id, params.remote_request_id), None)
        if prefill is None or prefill.pin is None:
            return None
        if prefill.tokens[: prefill.prompt_length * TOKEN_BYTES] != prompt:
            prefill.pin.release()
            return None
        return Pull(prefill.pin, link)

    def withdraw(self, engine_id: str) -> None:
        self._offers = {key: held for key, held in self._offers.items() if key[0] != engine_id}

    def release(self, params: TransferParams) -> None:
        prefill = self._offers.pop((params.remote_engine_id, params.remote_request_id), None)
        if prefill and prefill.pin:
            prefill.pin.release()
