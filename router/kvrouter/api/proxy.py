"""What is behind every forwarded route: one request, from its first byte to its last."""

import asyncio
import logging

from kvrouter.api.admission import Admission, Permit
from kvrouter.api.calls import CallReader
from kvrouter.api.errors import ApiError, send_error
from kvrouter.api.exchange import CLIENT_LEFT, Exchange
from kvrouter.api.keys import Keys
from kvrouter.api.upload import read_body
from kvrouter.dispatch.call import Call
from kvrouter.dispatch.dispatcher import Dispatcher
from kvrouter.dispatch.failures import NotResumable, NoWorker, Refused, WorkerFailed
from kvrouter.dispatch.sse import DONE
from kvrouter.http.errors import OutOfSockets
from kvrouter.telemetry.observer import Observer

log = logging.getLogger("kvrouter.api")


class Proxy:
    def __init__(
        self,
        keys: Keys,
        admission: Admission,
        calls: CallReader,
        dispatcher: Dispatcher,
        observer: Observer,
        discovered: asyncio.Event,
        max_body_bytes: int,
        timeout: float,
    ) -> None:
        self._calls, self._dispatcher, self._observer = calls, dispatcher, observer
        self._discovered, self._max_body_bytes, self._timeout = discovered, max_body_bytes, timeout
        self._keys = keys
        self._admission = admission

    async def forward(self, exchange: Exchange, response_id: str | None = None) -> None:
        permit: Permit | None = None
        call: Call | None = None
        error: ApiError | None = None
        try:
            permit = self._admission.admit(self._keys.authenticate(exchange.headers), exchange.arrival)
            data = await read_body(exchange, self._max_body_bytes, permit)
            if not self._discovered.is_set():
                await self._discovered.wait()
            call = await self._calls.read(exchange, data, permit, response_id)
            # Requests that came together then take each stage together, with its code in the CPU's caches.
            await asyncio.sleep(0)
            self._observer.begin(call, exchange)
            await self._dispatcher.serve(call, exchange)
        except asyncio.CancelledError:
            late = f"The request took over {self._timeout:g} s."
            error = (
                ApiError(504, late)
                if exchange.interruption == 504
                else ApiError(503, "The router is shutting down.")
            )
        except OutOfSockets:
            error = ApiError(503, "The router has too many connections open.")
        except (ApiError, Refused, NoWorker, WorkerFailed, NotResumable) as failure:
            error = _as_api_error(failure)
        except Exception:
            log.exception("A request failed in the router")
            error = ApiError(500, "The router failed; its log has the cause.")
        if permit:
            self._admission.release(permit)
        status = (
            (exchange.interruption or error.status) if error else 502 if exchange.failed else exchange.status
        )
        # Many clients close as soon as they read this.
        if status == CLIENT_LEFT and exchange.tail.endswith(DONE):
            status, error = 200, None
        tenant = permit.key.tenant if permit and permit.key else ""
        path = "/v1/responses/{id}" if response_id else exchange.path  # with no tenants, the id opens it
        self._observer.end(exchange.id, path, tenant, status, exchange.arrival, call, exchange)
        if error and status != CLIENT_LEFT:
            send_error(exchange, error, named_events=call is not None and not call.ends_with_done)


def _as_api_error(failure: ApiError | Refused | NoWorker | WorkerFailed | NotResumable) -> ApiError:
    if isinstance(failure, Refused):
        refusal = ApiError.busy if failure.estimated else ApiError.retry_after
        return refusal("The fleet is too busy to serve this request.", failure.retry_after)
    if isinstance(failure, NotResumable):
        return ApiError(502, f"The worker failed, and this answer cannot be resumed: {failure}.")
    if isinstance(failure, NoWorker):
        return ApiError(503, "No worker of this model is up.")
    if isinstance(failure, WorkerFailed):
        # Addresses and causes are for the operator's log.
        return ApiError(502, "The worker failed before its answer was complete.")
    return failure
