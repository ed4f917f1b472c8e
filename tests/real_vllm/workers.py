"""Starts real vLLM workers on the CPU, each on free loopback ports and in a process group of its own."""

import json
import os
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx

from tests.support.ports import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_SECONDS = 600

_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "UCX_TLS": "tcp,self,sm",
    "UCX_NET_DEVICES": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
}


def required_path(variable, meaning):
    path = os.environ.get(variable, "")
    if not os.path.exists(path):
        raise RuntimeError(f"Set {variable} to {meaning} (it is {path!r})")
    return path


def vllm_python():
    return required_path("KVROUTER_VLLM_PYTHON", "the python of an environment that has vLLM")


class Worker:
    """One `vllm serve` with KV events and replay. `role` is a NIXL kv_role, or None for no connector."""

    def __init__(self, role=None, args=(), connector="NixlConnector", extra=None, environment=None):
        self.role, self._environment = role, environment or {}
        self._transfer = {"kv_connector": connector, "kv_connector_extra_config": extra or {}}
        self.args = list(args)

    def start(self, log):
        port, events_port, replay_port, side_channel_port = (free_port() for _ in range(4))
        self.log = log
        self.url = f"http://127.0.0.1:{port}"
        self.events = f"tcp://127.0.0.1:{events_port}"
        self.replay = f"tcp://127.0.0.1:{replay_port}"
        events = {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            # vLLM binds its publisher only if the endpoint has a wildcard; otherwise it connects.
            "endpoint": f"tcp://*:{events_port}",
            "replay_endpoint": self.replay,
        }
        command = [
            *(vllm_python(), "-m", "vllm.entrypoints.openai.api_server"),
            *("--model", MODEL, "--host", "127.0.0.1", "--port", str(port)),
            *("--dtype", "float32", "--enforce-eager", "--max-model-len", "4096"),
            *("--enable-prompt-tokens-details", "--kv-events-config", json.dumps(events)),
            *self.args,
        ]
        if self.role:
            transfer = {**self._transfer, "kv_role": self.role, "kv_buffer_device": "cpu"}
            command += ["--kv-transfer-config", json.dumps(transfer)]
        environment = {
            **os.environ,
            **_ENVIRONMENT,
            **self._environment,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_channel_port),
        }
        with open(log, "wb") as output:
            self.process = subprocess.Popen(
                command, env=environment, stdout=output, stderr=output, start_new_session=True
            )

    def wait_until_healthy(self, deadline):
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health", trust_env=False).status_code == 200:
                    return
            time.sleep(0.5)
        tail = self.log.read_text(errors="replace")[-4000:]
        raise RuntimeError(f"vLLM did not start. The end of {self.log}:\n{tail}")

    def stop(self):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(15)
        # The engine is a child process, and can outlive the server.
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextmanager
def running(log_folder, *workers):
    """Starts the workers side by side, yields them once all are healthy, and stops them."""
    with ExitStack() as stack:
        for number, worker in enumerate(workers):
            worker.start(log_folder / f"vllm-{number}.log")
            stack.callback(worker.stop)
        deadline = time.monotonic() + START_SECONDS
        for worker in workers:
            worker.wait_until_healthy(deadline)
        yield workers
