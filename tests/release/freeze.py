"""Has a router of the release write `frozen/redis.json` and `frozen/trace.jsonl`."""

import asyncio
import json
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from tests.release.release import FROZEN, PROMPTS, unpack
from tests.support.processes import RouterProcess
from tests.support.redis_server import RedisServer
from tests.support.scripted import removed, stored
from tests.support.stage import Stage, ids


async def shut_down(router):
    router.process.terminate()
    await router.process.wait()


async def freeze_redis(stage, folder, release):
    redis = RedisServer(folder).start()
    stage.stack.callback(redis.stop)
    followed = await stage.worker(events={"replay": True})
    silent, changed, gone, added = await stage.workers(4)
    flags = "--redis-url", redis.url, "--policy", "round_robin"
    listed = [followed, silent, changed, gone]
    router = await RouterProcess(stage.stack, folder, listed, *flags, python_path=release).start()
    await followed.publisher.subscribed()

    admin = f"{router.operator_url}/admin/workers"
    await router.post(admin, json={"url": changed.url, "draining": True, "zone": "b"})
    await router.http.delete(admin, params={"url": gone.url})
    await router.complete(PROMPTS["anchored"])
    await router.complete(PROMPTS["modelled"])
    assert [seen.json["prompt"] for seen in followed.requests] == [PROMPTS["anchored"]]
    await router.post(admin, json={"url": added.url, "role": "decode", "node": "n7"})

    await followed.publisher.publish(
        stored(PROMPTS["gpu"]),
        stored(PROMPTS["gpu"], 7),  # second copies
        stored(PROMPTS["cpu"], medium="CPU"),
        stored(PROMPTS["storage"], medium="STORAGE"),
        stored(PROMPTS["anchored"], 8),
        stored(PROMPTS["salted"], extra_keys=[["pepper"]]),
        stored(PROMPTS["adapter"], lora_name="tuned"),
    )
    await asyncio.sleep(1)  # so that the log has a later change
    await followed.publisher.publish(removed(PROMPTS["gpu"], 9), removed(PROMPTS["gpu"], 9))
    await asyncio.sleep(1)
    await shut_down(router)

    keys = {}
    for key in sorted(redis.client.keys()):
        if redis.client.type(key) == b"list":
            keys[key.decode()] = [entry.hex() for entry in redis.client.lrange(key, 0, -1)]
        else:
            keys[key.decode()] = {
                url.decode(): data.decode() for url, data in redis.client.hgetall(key).items()
            }
    workers = {"followed": followed, "silent": silent, "changed": changed, "gone": gone, "added": added}
    dump = {"workers": {name: worker.url for name, worker in workers.items()}, "keys": keys}
    (FROZEN / "redis.json").write_text(json.dumps(dump, indent=1) + "\n")


async def freeze_trace(stage, folder, release):
    async def script(exchange):
        if exchange.json["max_tokens"] == 5:
            exchange.reply({}, 429)
        else:
            usage = {"completion_tokens": exchange.json["max_tokens"]}
            exchange.reply({"choices": [{"text": "x"}], "usage": usage})

    trace = folder / "trace.jsonl"
    worker = await stage.worker(script)
    router = await RouterProcess(
        stage.stack, folder, [worker], "--record", trace, python_path=release
    ).start()
    for prompt, tokens in ((ids(1100), 10), (ids(1600), 20), (ids(300, 1), 45), (ids(1000, 2), 5)):
        await router.complete(prompt, max_tokens=tokens)
        await asyncio.sleep(0.5)
    await shut_down(router)
    (FROZEN / "trace.jsonl").write_bytes(trace.read_bytes())


async def main():
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        release = unpack(folder)
        await freeze_redis(Stage(stack), folder, release)
        await freeze_trace(Stage(stack), folder, release)


if __name__ == "__main__":
    asyncio.run(main())
