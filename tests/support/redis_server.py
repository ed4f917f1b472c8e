"""A real redis-server on a free loopback port."""

import shutil
import socket
import subprocess
import time

import redis


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class RedisServer:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(port=self.port, host="127.0.0.1")

    def start(self):
        program = shutil.which("redis-server")
        if not program:
            raise RuntimeError("redis-server is not on PATH; `./run test` installs it")
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--dir", self.folder]
        self.process = subprocess.Popen([program, *options], stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            try:
                socket.create_connection(("127.0.0.1", self.port)).close()
            except OSError:
                time.sleep(0.01)
            else:
                return self
        raise RuntimeError("redis-server did not start")

    def stop(self):
        self.client.close()
        self.process.kill()
        self.process.wait()
