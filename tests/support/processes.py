"""Routers and emulated workers as processes of their own, which a test can freeze, kill and start again."""

import asyncio
import os
import signal
import sys
from contextlib import suppress

import httpx

from tests.support.ports import free_port
from tests.support.stage import RouterClient, until


class _Process:
    def __init__(self, stack, folder, port, words, python_path=()):
        self._words, self._folder, self._log = words, folder, folder / f"{port}.log"
        self._python_path = python_path
        self.url, self.process = f"http://127.0.0.1:{port}", None
        stack.push_async_callback(self.kill)

    @property
    def log(self):
        return self._log.read_text()

    async def start(self, command=(sys.executable, "-m", "kvrouter")):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("KVROUTER_")}
        environment["TMPDIR"] = str(self._folder)  # a killed process cannot clean up
        folders = [*self._python_path, environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in folders if folder)
        with self._log.open("ab") as log:
            words = *command, *map(str, self._words)
            self.process = await asyncio.create_subprocess_exec(
                *words, stdout=log, stderr=log, env=environment
            )
        async with httpx.AsyncClient(trust_env=False) as http:

            async def answers():
                assert self.process.returncode is None, self.log
                with suppress(httpx.TransportError):
                    return (await http.get(self.url + self.READY)).status_code == 200
                return await asyncio.sleep(0.05)

            await until(answers, 60)
        return self

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    async def kill(self):
        if self.process and self.process.returncode is None:
            self.process.kill()
            await self.process.wait()


class WorkerProcess(_Process):
    READY = "/health"

    def __init__(self, stack, folder, *flags):
        port = free_port()
        super().__init__(stack, folder, port, ["emulate", "--workers", 1, "--port", port, *flags])


class RouterProcess(_Process, RouterClient):
    READY = "/ready"

    def __init__(self, stack, folder, workers, *flags, python_path=()):
        """`python_path` has folders that are searched first: those of a plugin, or of another release."""
        port, operator = free_port(), free_port()
        fleet = ["--worker-urls", *(worker.url for worker in workers)] if workers else []
        words = ["serve", "--port", port, "--prometheus-port", operator, *fleet, *flags]
        _Process.__init__(self, stack, folder, port, words, python_path)
        RouterClient.__init__(self, (self.url, f"http://127.0.0.1:{operator}"), stack)
        self.policy_may_fail = False
        stack.callback(self._check_policy)

    def _check_policy(self):
        if self.process and not self.policy_may_fail:
            assert "The policy failed" not in self.log, "the fallback hid it"


async def started(*processes):
    return await asyncio.gather(*(process.start() for process in processes))
