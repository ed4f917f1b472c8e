"""KV connectors: what a prefill leg and a decode leg must say so that the KV moves between them."""

from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlsplit

import msgspec

from kvrouter.http.urls import host_and_port
from kvrouter.protocols.body import Body

MOONCAKE_BOOTSTRAP_PORT = 8998


class Transfer(msgspec.Struct, frozen=True, kw_only=True):
    """One attempt at a split."""

    id: str  # also both legs' X-Request-Id
    prefiller_url: str
    prefiller_rank: int  # in its whole data-parallel group
    prefiller_local_rank: int  # on its own server
    bootstrap_port: int
    # For the connector's notes on this prefiller. It is emptied when that restarts, or a transfer fails.
    known: dict[str, Any]
    get_json: Callable[[str], Awaitable[Any]]


class Connector:
    """Gives each leg's `kv_transfer_params`: any JSON value, JSON text as bytes, or None for none.

    As it stands it says nothing, which suits workers that share a store.
    """

    # The prefiller holds its blocks for the decoder, and only a decoder's request frees them early.
    pins = False
    # The prefiller keeps its blocks for the decoder only if its leg ends by the length cap, and not by a stop
    # token. Where a route cannot ensure that, the decode leg starts afterwards, with `decode_params`.
    needs_length_cap = False

    def prefill_params(self, transfer: Transfer) -> object:
        return None

    async def concurrent_params(self, transfer: Transfer) -> object:
        """For a decode leg that starts beside the prefill. With None, it starts afterwards."""
        return None

    def decode_params(self, transfer: Transfer, returned: bytes | None) -> object:
        """For a decode leg that starts afterwards. `returned` is the JSON of what the prefiller gave."""
        return None


class NixlPull(Connector):
    pins = True
    _UNKNOWN = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))

    def prefill_params(self, transfer: Transfer) -> object:
        return {"do_remote_decode": True, "do_remote_prefill": False, **self._UNKNOWN}

    def decode_params(self, transfer: Transfer, returned: bytes | None) -> object:
        return returned


class NixlPush(NixlPull):
    """No route tells of a prefiller's engine id, so its first transfer waits for the prefill to name it."""

    _ADDRESS = (
        "remote_engine_id",
        "remote_host",
        "remote_port",
        "tp_size",
        "pp_size",
        "dcp_size",
        "transfer_mode",
    )

    async def concurrent_params(self, transfer: Transfer) -> object:
        if not transfer.known:
            return None
        flags = {"do_remote_prefill": True, "do_remote_decode": False, "remote_request_id": transfer.id}
        return flags | transfer.known

    def decode_params(self, transfer: Transfer, returned: bytes | None) -> object:
        given = msgspec.json.decode(returned or b"{}")
        transfer.known.update((name, given[name]) for name in self._ADDRESS if name in given)
        return returned


class Mooncake(Connector):
    needs_length_cap = True

    def prefill_params(self, transfer: Transfer) -> object:
        return {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": transfer.id}

    async def concurrent_params(self, transfer: Transfer) -> object:
        if not transfer.known:
            await self._find_prefiller(transfer)
        return self.decode_params(transfer, None)

    def decode_params(self, transfer: Transfer, returned: bytes | None) -> object:
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "transfer_id": transfer.id,
            **transfer.known,
        }

    async def _find_prefiller(self, transfer: Transfer) -> None:
        host = urlsplit(transfer.prefiller_url).hostname or ""
        address = f"http://{host_and_port(host, transfer.bootstrap_port)}"
        engines = await transfer.get_json(f"{address}/query")
        engine = engines.get(str(transfer.prefiller_rank)) or engines[str(transfer.prefiller_local_rank)]
        transfer.known.update(remote_bootstrap_addr=address, remote_engine_id=engine["engine_id"])


def peer_tier_params(peer_url: str, port: int, request_id: str) -> object:
    """For a worker with vLLM's P2P tier. It loads what that peer's CPU tier has, and computes the rest."""
    peer = {"kv_request_id": request_id, "remote_host": urlsplit(peer_url).hostname, "remote_port": port}
    return {"remote_kv_source": peer}


def side_channel_host(returned: bytes | None) -> Any:
    """The host from which a NIXL prefiller tells its decoder to read, if it names one."""
    return Body(returned or b"{}").get("remote_host")
