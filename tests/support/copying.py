"""Workers of the role `any` behind a router, and a policy that copies whenever it can."""

from kvrouter import Copy, Policy, Send


class CopiesToTheLast(Policy):
    """Whatever the first worker has goes to the last. A prompt that it lacks goes to it."""

    def schedule(self, waiting, now):
        for request in waiting:
            first = request.workers[0]
            last = request.workers[-1]
            can_copy = first in request.sources and last in request.decoders
            if not any(worker.cached_tokens(request) for worker in request.workers):
                yield Send(request, first)
            elif can_copy and first.cached_tokens(request) > last.cached_tokens(request):
                yield Copy(request, last, first)
            else:
                yield Send(request, last)


async def any_role_router(stage, *workers, policy=None, **flags):
    router = await stage.router(*workers, policy=policy or CopiesToTheLast(), **flags)
    for worker in workers:
        await set_entry(router, worker)
    return router


async def set_entry(router, worker, **keys):
    entry = {"url": worker.url, "role": "any", **keys}
    reply = await router.post(f"{router.operator_url}/admin/workers", json=entry)
    reply.raise_for_status()
