"""A real redis-server, or Valkey, on a free loopback port."""

import shutil
import socket
import subprocess
import time

import redis

from tests.support.ports import free_port


class RedisServer:
    def __init__(self, folder, *lines, kind="redis", sentinel=False, password=None, tls=None):
        """`lines` are of its config file. `tls` is a Certificates."""
        self.port, self._kind, self._sentinel = free_port(), kind, sentinel
        self.url = f"redis://127.0.0.1:{self.port}"
        self._config = folder / f"{self.port}.conf"
        lines = ["bind 127.0.0.1", f"dir {folder}", f"dbfilename {self.port}.rdb", 'save ""', *lines]
        lines += [f"requirepass {password}", f"masterauth {password}"] if password else []
        if tls:
            files = [f"tls-cert-file {tls.cert}", f"tls-key-file {tls.key}", f"tls-ca-cert-file {tls.ca}"]
            lines += [*files, "tls-auth-clients no", "tls-replication yes", "tls-cluster yes"]
        lines += ["port 0", f"tls-port {self.port}"] if tls else [f"port {self.port}"]
        self._config.write_text("\n".join(lines))
        secure = {"ssl": True, "ssl_ca_certs": tls.ca} if tls else {}
        self.client = redis.Redis(port=self.port, host="127.0.0.1", password=password, **secure)

    def start(self):
        if not (program := shutil.which(f"{self._kind}-server")):
            raise RuntimeError(f"{self._kind}-server is not on PATH; `./run test` installs it")
        command = [program, self._config, *["--sentinel"] * self._sentinel]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            try:
                socket.create_connection(("127.0.0.1", self.port)).close()
            except OSError:
                time.sleep(0.01)
            else:
                return self
        raise RuntimeError(f"{self._kind}-server did not start")

    def stop(self):
        self.client.close()
        self.process.kill()
        self.process.wait()
