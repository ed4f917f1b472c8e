"""The metrics, the Grafana dashboard's queries and the alert rules, on a real Prometheus."""

import asyncio
import json
import math
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import yaml

from kvrouter_loadtest.workload import WORD_IDS
from tests.support.answers import request_and_answer
from tests.support.ports import free_port
from tests.support.stage import CHAT, until

ROOT = Path(__file__).parents[2]
RULES = ROOT / "config/monitoring/alerts.yaml"


async def test_every_query_has_data_and_faults_raise_their_alerts(
    stage, serve, fleet, split, redis, tmp_path
):
    router, address = await serve([], *split), f"127.0.0.1:{free_port()}"
    scrape = {"job_name": "r", "static_configs": [{"targets": [router.operator_url[7:]]}]}
    timing = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    (config := tmp_path / "p.yaml").write_text(
        json.dumps({"global": timing, "rule_files": [str(RULES)], "scrape_configs": [scrape]})
    )
    flags = (
        f"--config.file={config}",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    )
    server = await asyncio.create_subprocess_exec("prometheus", *flags, stderr=subprocess.DEVNULL)
    stage.stack.push_async_callback(server.wait)
    stage.stack.callback(server.kill)

    async def ask(query):
        await router.post(CHAT, json=request_and_answer(list(WORD_IDS[:200]), 5, stream=True)[0])
        with suppress(httpx.TransportError, json.JSONDecodeError):
            reply = (await router.get(f"http://{address}/api/v1/query", params={"query": query})).json()
            assert reply["status"] == "success", reply
            return [each for each in reply["data"]["result"] if math.isfinite(float(each["value"][1]))]
        return await asyncio.sleep(0.1, [])

    panels = json.loads((ROOT / "config/monitoring/grafana.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]
    ]
    queries += re.findall(
        r"^\| \w+ \| `(\w+\(.*\))` \|", (ROOT / "docs/deploying.md").read_text(), re.MULTILINE
    )
    rules = yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
    queries += [re.sub(r" > 0$", "", rule["expr"]) for rule in rules if rule["expr"].endswith(" > 0")]
    for query in queries:
        await until(lambda: ask(query), 40)  # noqa: B023
    # Prometheus's naming conventions: base units, and `_total` for counters alone.
    for name, kind in re.findall(r"# TYPE (kvrouter\S+) (\w+)", (await router.get("/metrics")).text):
        assert re.fullmatch("[a-z_]+", name) and not re.search("_(ms|percent|count|sum)$", name)
        assert name.endswith("_total") == (kind == "counter")
    assert await ask("ALERTS") == []
    redis.stop()
    await fleet.stop()

    async def all_raised():
        raised = {each["metric"]["alertname"][8:] for each in await ask("ALERTS")}
        return raised == {"MissesItsSlo", "FailsRequests", "WorkerDown", "RedisDown"}

    await until(all_raised, 40)
