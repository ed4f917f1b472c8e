"""A real kube-apiserver and etcd on loopback. No controller or kubelet runs, so tests set pods' status."""

import json
import subprocess
import time
from contextlib import suppress

import httpx

from kvrouter.tls import trusting
from tests.support.certificates import Certificates, old_authority
from tests.support.ports import free_port


class Cluster:
    def __init__(self, folder):
        self._folder = folder
        self._files = Certificates(folder, old_authority())
        self._port = free_port()
        self.etcd_url, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        flags = {"data-dir": folder / "etcd", "listen-peer-urls": peer, "unsafe-no-fsync": "true"}
        self._etcd = self._run(
            "etcd", flags | dict.fromkeys(("listen-client-urls", "advertise-client-urls"), self.etcd_url)
        )
        (folder / "tokens.csv").write_text("admin-token,admin,1,system:masters\n")
        self.http = httpx.Client(
            base_url=f"https://127.0.0.1:{self._port}",
            headers={"authorization": "Bearer admin-token"},
            verify=trusting(self._files.ca),
            trust_env=False,
            timeout=30,
        )

    def _run(self, program, flags):
        with (self._folder / f"{program}.log").open("ab") as log:
            return subprocess.Popen(
                [program, *(f"--{k}={v}" for k, v in flags.items())], stdout=log, stderr=log
            )

    def start_api_server(self):
        files = self._files
        self._server = self._run(
            "kube-apiserver",
            {
                "etcd-servers": self.etcd_url,
                "bind-address": "127.0.0.1",
                "advertise-address": "127.0.0.1",
                "endpoint-reconciler-type": "none",
                "secure-port": self._port,
                "tls-cert-file": files.cert,
                "tls-private-key-file": files.key,
                "token-auth-file": self._folder / "tokens.csv",
                "authorization-mode": "RBAC",
                "service-account-issuer": "https://kubernetes.test",
                "service-account-key-file": files.key,
                "service-account-signing-key-file": files.key,
                "service-cluster-ip-range": "10.0.0.0/24",
                "disable-admission-plugins": "ServiceAccount",
                "watch-cache": "false",  # so that compacting etcd expires a watch
            },
        )
        while self._server.poll() is None:
            with suppress(httpx.TransportError):
                if (
                    self.http.get("/readyz").is_success
                    and self.http.get("/api/v1/namespaces/default").is_success
                ):
                    return
            time.sleep(0.1)
        raise RuntimeError((self._folder / "kube-apiserver.log").read_text()[-3000:])

    def kill_api_server(self):
        self._server.kill()
        self._server.wait()

    def stop(self):
        self.kill_api_server()
        self._etcd.kill()
        self._etcd.wait()
        self.http.close()

    def call(self, method, path, body=None, **options):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        reply = self.http.request(
            method, path, content=json.dumps(body or {}), headers={"content-type": kind}, **options
        )
        assert reply.is_success and "warning" not in reply.headers, (reply.text, reply.headers)
        return reply.json()

    def apply(self, document):
        version = document["apiVersion"]
        plural = document["kind"].lower().replace("policy", "policie") + "s"
        path = f"/{'apis' if '/' in version else 'api'}/{version}/namespaces/default/{plural}"
        return self.call("POST", path, document, params={"fieldValidation": "Strict"})

    def stored(self, group, plural):
        """By name, as the API server keeps them, with its defaults filled in."""
        items = self.call("GET", f"/apis/{group}/v1/namespaces/default/{plural}")["items"]
        return {item["metadata"]["name"]: item for item in items}

    def kubeconfig(self, account):
        token = self.call(
            "POST", f"/api/v1/namespaces/default/serviceaccounts/{account}/token", {"spec": {}}
        )["status"]["token"]
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c", "namespace": "default"}}],
            "clusters": [
                {
                    "name": "c",
                    "cluster": {"server": str(self.http.base_url), "certificate-authority": self._files.ca},
                }
            ],
            "users": [{"name": "c", "user": {"token": token}}],
        }
        (path := self._folder / "kubeconfig").write_text(json.dumps(config))
        return str(path), token

    def compact(self):
        """Forget all history, as the API server does every five minutes."""
        for number in range(2):
            made = self.apply(
                {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"generateName": f"c{number}-"}}
            )
        revision = {"revision": made["metadata"]["resourceVersion"], "physical": True}
        httpx.post(f"{self.etcd_url}/v3/kv/compaction", json=revision, trust_env=False).raise_for_status()
