"""A Kubernetes control plane on loopback: kubeadm's certificates, etcd 3.5 and kube-apiserver, with no kubelet."""

import json
import ssl
import subprocess
from pathlib import Path
from typing import Any

from tests.support import net, programs
from tests.support.certs import Identity
from tests.support.etcd import Cluster
from tests.support.process import Process


class Pki:
    """What kubeadm keeps in /etc/kubernetes/pki, made by kubeadm in `directory`."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        version = programs.run("kubeadm", "version", "--output=short").stdout.strip()
        # With the version and the runtime's socket given, kubeadm looks for neither. It refuses to advertise loopback,
        # so it gets an address for documentation, which only ends up in the certificates.
        documents = {
            "InitConfiguration": {
                "localAPIEndpoint": {"advertiseAddress": "192.0.2.1"},
                "nodeRegistration": {"name": "control-plane", "criSocket": f"unix://{directory}/unused.sock"},
            },
            "ClusterConfiguration": {
                "kubernetesVersion": version.partition("-")[0].partition("+")[0],
                "certificatesDir": str(directory),
                "apiServer": {"certSANs": ["127.0.0.1"]},
            },
        }
        config = directory / "kubeadm.yaml"
        head = {"apiVersion": "kubeadm.k8s.io/v1beta4"}
        config.write_text("\n---\n".join(json.dumps(head | {"kind": kind} | one) for kind, one in documents.items()))
        programs.run("kubeadm", "init", "phase", "certs", "all", f"--config={config}")
        self.ca, self.etcd_ca = directory / "ca.crt", directory / "etcd/ca.crt"
        self.apiserver = self._identity("apiserver", self.ca)
        self.admin = self._identity("apiserver-kubelet-client", self.ca)
        self.etcd_client = self._identity("apiserver-etcd-client", self.etcd_ca)
        self.etcd_server = self._identity("etcd/server", self.etcd_ca)
        self.etcd_peer = self._identity("etcd/peer", self.etcd_ca)
        self.healthcheck = self._identity("etcd/healthcheck-client", self.etcd_ca)

    def _identity(self, stem: str, ca: Path) -> Identity:
        cert, key, bundle = (self.directory / f"{stem}.{suffix}" for suffix in ("crt", "key", "pem"))
        bundle.touch(0o600)
        bundle.write_text(key.read_text() + cert.read_text())
        return Identity(cert, key, bundle, ca)

    def cluster(self, size: int = 3, *flags: str) -> Cluster:
        """etcd 3.5 with mutual TLS for clients and between members, not yet started."""
        peer = self.etcd_peer
        cluster = Cluster(size, tls=self.etcd_server, mutual=True, version="3.5")
        for member in cluster:
            member.peer_url = f"https://{member.peer_address}"
        for member in cluster:
            member.command += [
                f"--listen-peer-urls={member.peer_url}",
                f"--initial-advertise-peer-urls={member.peer_url}",
                f"--initial-cluster={','.join(f'{one.name}={one.peer_url}' for one in cluster)}",
                f"--peer-cert-file={peer.cert}",
                f"--peer-key-file={peer.key}",
                f"--peer-trusted-ca-file={peer.ca}",
                "--peer-client-cert-auth",
                # As in kubeadm's manifest.
                "--experimental-initial-corrupt-check",
                "--experimental-watch-progress-notify-interval=5s",
                *flags,
            ]
        return cluster


class ApiServer(Process):
    """`ApiServer(pki, [member.address for member in cluster])`. Later flags win, so `flags` can override ours."""

    def __init__(self, pki: Pki, endpoints: list[str], *flags: str) -> None:
        program = programs.find("kube-apiserver")
        super().__init__()
        self.pki, self.address = pki, net.free_address()
        token = "for-tests-only"
        self._authorization = {"authorization": f"Bearer {token}"}
        tokens = self.directory / "tokens.csv"
        tokens.write_text(f"{token},admin,admin,system:masters\n")
        self.kubeconfig = self.directory / "kubeconfig"
        server = {"server": f"https://{self.address}", "certificate-authority": str(pki.ca)}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps(kubeconfig))
        self.command = [
            program,
            "--bind-address=127.0.0.1",
            f"--secure-port={net.split(self.address)[1]}",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--etcd-servers={','.join(f'https://{endpoint}' for endpoint in endpoints)}",
            f"--etcd-cafile={pki.etcd_ca}",
            f"--etcd-certfile={pki.etcd_client.cert}",
            f"--etcd-keyfile={pki.etcd_client.key}",
            f"--tls-cert-file={pki.apiserver.cert}",
            f"--tls-private-key-file={pki.apiserver.key}",
            f"--service-account-key-file={pki.directory / 'sa.pub'}",
            f"--service-account-signing-key-file={pki.directory / 'sa.key'}",
            "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--authorization-mode=RBAC",
            f"--token-auth-file={tokens}",
            "--allow-privileged",
            # No controller runs to give each namespace its default service account.
            "--disable-admission-plugins=ServiceAccount",
            *flags,
        ]

    def request(self, path: str, method: str = "GET", body: object = None, timeout: float = 30) -> net.Response:
        """One request as the administrator, which is far cheaper than kubectl."""
        data = None if body is None else json.dumps(body)
        headers = self._authorization | {"content-type": "application/json"}
        tls = ssl.create_default_context(cafile=self.pki.ca)
        return net.request(self.address, path, method, data, headers, tls=tls, timeout=timeout)

    def is_ready(self) -> bool:
        return all(self.request(path, timeout=5).status == 200 for path in ("/readyz", "/api/v1/namespaces/default"))

    def kubectl(self, *args: object, **options: Any) -> subprocess.CompletedProcess[str]:
        """The options are those of `programs.run`."""
        own = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.directory / 'cache'}"]
        return programs.run("kubectl", *own, *args, **options)
