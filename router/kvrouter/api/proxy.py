"""The ASGI endpoint behind every forwarded route: one request, from its first byte to its last."""

import asyncio
import logging
import time

from starlette.types import Receive, Scope, Send

from kvrouter.api.admission import Admission, Visit
from kvrouter.api.calls import CallReader
from kvrouter.api.errors import ApiError, send_error
from kvrouter.api.upload import ClientLeft, read_body
from kvrouter.dispatch.dispatcher import Dispatcher
from kvrouter.dispatch.failures import NotResumable, NoWorker, Refused, WorkerFailed
from kvrouter.dispatch.legs import Call
from kvrouter.dispatch.relay import Client
from kvrouter.dispatch.upstream import OutOfSockets
from kvrouter.telemetry.metrics import Metrics
from kvrouter.telemetry.recorder import Recorder, Tally

log = logging.getLogger("kvrouter.api")

CLIENT_LEFT = 499  # nginx's status for it; never sent


class Proxy:
    def __init__(
        self,
        admission: Admission,
        calls: CallReader,
        dispatcher: Dispatcher,
        metrics: Metrics,
        discovered: asyncio.Event,
        max_body_bytes: int,
        timeout: float,
        recorder: Recorder | None,
    ) -> None:
        self._calls, self._dispatcher, self._metrics = calls, dispatcher, metrics
        self._discovered, self._max_body_bytes, self._timeout = discovered, max_body_bytes, timeout
        self._admission, self._recorder = admission, recorder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tally = Tally(send) if self._recorder else None
        arrival, client = time.monotonic(), Client(tally or send)
        visit: Visit | None = None
        call: Call | None = None
        watcher: asyncio.Task[None] | None = None
        error: ApiError | None = None
        status = 500
        try:
            visit = self._admission.admit(scope["headers"], arrival)
            async with asyncio.timeout(self._timeout) as deadline:
                data = await read_body(scope["headers"], receive, self._max_body_bytes, visit)
                watcher = asyncio.create_task(_expire_on_disconnect(receive, deadline))
                await self._discovered.wait()
                call = await self._calls.read(scope, data, arrival, visit)
                await self._dispatcher.serve(call, client)
            status = client.status
        except ClientLeft:
            status = CLIENT_LEFT
        except TimeoutError:
            if watcher and watcher.done():
                status = CLIENT_LEFT
            else:
                error = ApiError(504, f"The request took over {self._timeout:g} s.")
        except asyncio.CancelledError:
            # Only the server cancels a request, when its time to shut down is up.
            error = ApiError(503, "The router is shutting down.")
        except OutOfSockets:
            error = ApiError(503, "The router has too many connections open.")
        except (ApiError, Refused, NoWorker, WorkerFailed, NotResumable) as failure:
            error = _as_api_error(failure)
        except Exception:
            log.exception("A request failed in the router")
            error = ApiError(500, "The router failed; its log has the cause.")
        finally:
            if watcher:
                watcher.cancel()
            if visit:
                visit.close()
            status = error.status if error else status
            self._metrics.count_request(
                call.ticket.model if call else "",
                status,
                client.first_token_at and client.first_token_at - arrival,
                time.monotonic() - arrival,
            )
            if self._recorder and tally and call:
                self._recorder.record(scope["path"], call.ticket, status, tally.tokens)
        if error:
            await send_error(client, error, named_events=call is not None and not call.ends_with_done)


async def _expire_on_disconnect(receive: Receive, deadline: asyncio.Timeout) -> None:
    """A client that leaves ends its request the way a timeout does, whatever it is waiting for."""
    while (await receive())["type"] != "http.disconnect":
        pass
    if not deadline.expired():
        deadline.reschedule(0)


def _as_api_error(failure: ApiError | Refused | NoWorker | WorkerFailed | NotResumable) -> ApiError:
    if isinstance(failure, Refused):
        return ApiError.busy("The fleet is too busy to serve this request.", failure.retry_after)
    if isinstance(failure, NotResumable):
        return ApiError(502, f"The worker failed, and this answer cannot be resumed: {failure}.")
    if isinstance(failure, NoWorker):
        return ApiError(503, "No worker of this model is up.")
    if isinstance(failure, WorkerFailed):
        # Addresses and causes are for the operator's log.
        return ApiError(502, "The worker failed before its answer was complete.")
    return failure
