"""A connector that uses every name of the contract. After its first transfer, its legs run side by side."""

import json

from kvrouter import Connector, Transfer


class Parcel(Connector):
    pins = True

    def prefill_params(self, transfer: Transfer):
        return {"parcel": transfer.id, "ranks": [transfer.prefiller_rank, transfer.prefiller_local_rank]}

    async def concurrent_params(self, transfer: Transfer):
        if not transfer.known:
            return None
        depot = await transfer.get_json(f"http://127.0.0.1:{transfer.bootstrap_port}/depot")
        return {"parcel": transfer.id, **transfer.known, **depot}

    def decode_params(self, transfer: Transfer, returned: bytes | None):
        transfer.known.update(json.loads(returned))
        return json.dumps({"from": transfer.prefiller_url, **transfer.known}).encode()
