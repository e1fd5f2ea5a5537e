"""A real Kubernetes control plane on loopback: etcd, the API server, the scheduler and the controllers."""

import contextlib
import json
import re
import secrets
import subprocess
import tempfile
from pathlib import Path

import requests
import yaml

from tests.helpers.registry import tls_in
from tests.helpers.tools import PROJECT, eventually, free_port, sh, tool

USER = "engineer"  # who has only the rights that a test grants


def documented_role():
    page = (PROJECT / "docs/how-to/kubernetes.md").read_text()
    return next(
        yaml.safe_load(block) for block in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL) if "kind: Role" in block
    )


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.tls = tls_in(folder / "tls")
        self.certificate = folder / "tls/ca.crt"
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.tokens = {"admin": secrets.token_hex(), USER: secrets.token_hex()}
        self.admin_config = self.write_config(folder / "admin.conf", "admin", "default")
        self._session = requests.Session()
        self._session.trust_env = False

    def write_config(self, path, user, namespace):
        config = {
            "current-context": "tests",
            "clusters": [
                {"name": "c", "cluster": {"server": self.url, "certificate-authority": str(self.certificate)}}
            ],
            "users": [{"name": user, "user": {"token": self.tokens[user]}}],
            "contexts": [{"name": "tests", "context": {"cluster": "c", "user": user, "namespace": namespace}}],
        }
        path.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
        return path

    def request(self, method, path, body=None):
        """As the administrator. None if there is no such object."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.tokens['admin']}", "Content-Type": kind}
        response = self._session.request(
            method, self.url + path, json=body, headers=headers, verify=str(self.certificate), timeout=60
        )
        if response.status_code == 404:
            return None
        assert response.ok, response.text
        return response.json()

    def kubectl(self, *arguments, **options):
        """As the administrator."""
        cache = f"--cache-dir={self.folder}/kubectl"
        return sh(tool("kubectl"), f"--kubeconfig={self.admin_config}", cache, *arguments, **options)

    def is_ready(self):
        with contextlib.suppress(requests.ConnectionError):
            return self._session.get(f"{self.url}/readyz", verify=str(self.certificate), timeout=30).ok
        return False


class Namespace:
    """It enforces the `baseline` policy for pods, as many clusters do."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.name = f"test-{secrets.token_hex(4)}"
        self.core = f"/api/v1/namespaces/{self.name}"
        labels = {"pod-security.kubernetes.io/enforce": "baseline", "pod-security.kubernetes.io/warn": "baseline"}
        cluster.request("POST", "/api/v1/namespaces", {"metadata": {"name": self.name, "labels": labels}})
        eventually(lambda: cluster.request("GET", f"{self.core}/serviceaccounts/default"))

    def create(self, kind, name, **fields):
        return self.cluster.request("POST", f"{self.core}/{kind}", {"metadata": {"name": name}, **fields})

    def grant(self, role):
        rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{self.name}"
        self.cluster.request("POST", f"{rbac}/roles", role)
        binding = {
            "metadata": role["metadata"],
            "roleRef": {"kind": "Role", "name": role["metadata"]["name"]},
            "subjects": [{"kind": "User", "name": USER}],
        }
        self.cluster.request("POST", f"{rbac}/rolebindings", binding)

    def claim(self, name, folder):
        """A claim that is bound to a folder of this machine."""
        folder.mkdir(parents=True, exist_ok=True)
        size = {"storage": "1Gi"}
        volume = {"capacity": size, "accessModes": ["ReadWriteMany"], "hostPath": {"path": str(folder)}}
        volume["claimRef"] = {"namespace": self.name, "name": name}
        self.cluster.request("POST", "/api/v1/persistentvolumes", {"metadata": {"generateName": "pv-"}, "spec": volume})
        self.create(
            "persistentvolumeclaims", name, spec={"accessModes": ["ReadWriteMany"], "resources": {"requests": size}}
        )

    def pods(self):
        return self.cluster.request("GET", f"{self.core}/pods")["items"]

    def jobs(self):
        return self.cluster.request("GET", f"/apis/batch/v1/namespaces/{self.name}/jobs")["items"]

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        self.cluster.request("POST", f"{self.core}/pods/{pod}/eviction", eviction)


@contextlib.contextmanager
def real_cluster():
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        cluster = Cluster(folder)

        def start(program, **flags):
            log = stack.enter_context((folder / f"{program}.log").open("w"))
            words = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
            daemon = subprocess.Popen([tool(program), *words], stdout=log, stderr=log, cwd=folder)
            stack.callback(daemon.wait)
            stack.callback(daemon.kill)

        etcd = f"http://127.0.0.1:{free_port()}"
        peer = f"http://127.0.0.1:{free_port()}"
        start("etcd", listen_client_urls=etcd, advertise_client_urls=etcd, listen_peer_urls=peer, unsafe_no_fsync=True)
        users = f'{cluster.tokens["admin"]},admin,1,"system:masters"\n{cluster.tokens[USER]},{USER},2\n'
        (folder / "tokens.csv").write_text(users)
        key = folder / "tls/key.pem"
        start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=cluster.port,
            endpoint_reconciler_type="none",
            service_cluster_ip_range="10.0.0.0/24",
            tls_cert_file=cluster.certificate,
            tls_private_key_file=key,
            token_auth_file="tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer=cluster.url,
            service_account_key_file=key,
            service_account_signing_key_file=key,
            # So kubectl's WebSocket reaches the stand-in kubelet, which speaks no SPDY.
            feature_gates="TranslateStreamCloseWebsocketRequests=false",
        )
        eventually(cluster.is_ready, 180)
        alone = {"kubeconfig": cluster.admin_config, "leader_elect": False, "secure_port": 0}
        start("kube-scheduler", **alone)
        start("kube-controller-manager", **alone, flex_volume_plugin_dir=folder / "plugins")
        yield cluster
