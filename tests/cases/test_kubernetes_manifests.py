"""The files under deploy/, put to a real API server. No kubelet runs, so no container does."""

import os
import re

import yaml

from tests.support import net, programs
from tests.support.cli import RunningProxy
from tests.support.kubernetes import ApiServer, Pki

DEPLOY = programs.ROOT / "deploy"
BUILDS = [
    "standalone",
    "sidecar",
    *sorted(f"overlays/{one.name}" for one in (DEPLOY / "kubernetes/overlays").iterdir()),
]
POD = DEPLOY / "kubeadm/pod.yaml"
# A stand-in for the Prometheus Operator's definition. It checks nothing but the metadata.
POD_MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: podmonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: PodMonitor, plural: podmonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


def dry_run(api, text, *flags):
    return api.kubectl("apply", "--dry-run=server", "--warnings-as-errors", "-f", "-", *flags, input=text, check=False)


def test_the_api_server_accepts_every_manifest(start, tmp_path):
    pki = Pki(tmp_path / "pki")
    api = start(ApiServer(pki, [start(pki.cluster(1))[0].address]))
    api.kubectl("apply", "-f", "-", input=POD_MONITORS)
    api.kubectl("wait", "--for=condition=Established", "crd/podmonitors.monitoring.coreos.com")
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    assert api.request("/api/v1/namespaces", "POST", {"metadata": {"name": "strict", "labels": labels}}).status == 201

    for build in BUILDS:
        objects = list(yaml.safe_load_all(api.kubectl("kustomize", DEPLOY / "kubernetes" / build).stdout))
        # The standard is enforced on pods, which no controller makes here.
        [template] = [one["spec"]["template"] for one in objects if "template" in one.get("spec", {})]
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"] | {"name": "p"}}
        done = dry_run(api, yaml.safe_dump_all([*objects, pod | {"spec": template["spec"]}]), "--namespace=strict")
        assert (done.returncode, done.stderr) == (0, ""), build
        assert done.stdout.count("created (server dry run)") == len(objects) + 1

    done = dry_run(api, POD.read_text())
    assert (done.returncode, done.stderr) == (0, "")
    # The static pod needs the host, so it shows that the standard is in force.
    assert "violates PodSecurity" in dry_run(api, POD.read_text().replace("kube-system", "strict")).stderr


def test_the_static_pod_carries_an_api_server(start, tmp_path):
    host, root = tmp_path / "host", tmp_path / "container"
    pki = Pki(host / "etc/kubernetes/pki")
    cluster = start(pki.cluster(3))
    spec = yaml.safe_load(POD.read_text())["spec"]
    [container] = spec["containers"]

    # Only addresses and the root of paths are changed.
    text = (DEPLOY / "kubeadm/config.yaml").read_text().replace(" /etc/", f" {root}/etc/")
    for listener, member in zip(yaml.safe_load(text)["listeners"], cluster, strict=True):
        text = text.replace(listener["upstream"], member.url)
    ports = {address: net.free_address() for address in re.findall(r"127\.0\.0\.1:(?:123\d\d|9379)\b", text)}
    text = re.sub("|".join(ports), lambda found: ports[found[0]], text)
    (host / "etc/kubernetes/h2scope").mkdir()
    (host / "etc/kubernetes/h2scope/config.yaml").write_text(text)
    # Like a mount, a hard link follows a file that is rewritten, and not one that is replaced.
    volumes = {volume["name"]: host / volume["hostPath"]["path"][1:] for volume in spec["volumes"]}
    for mount in container["volumeMounts"]:
        source, target = volumes[mount["name"]], root / mount["mountPath"][1:]
        target.parent.mkdir(parents=True, exist_ok=True)
        target.symlink_to(source) if source.is_dir() else os.link(source, target)
    assert not list(root.rglob("ca.key"))

    command, *args = (f"{root}{arg}" if arg.startswith("/") else arg for arg in container["args"])
    assert command == "run"
    proxy = start(RunningProxy(*args, admin=None))
    for probe in (container[name]["httpGet"] for name in ("startupProbe", "livenessProbe")):
        assert net.request(ports[f"{probe['host']}:{probe['port']}"], probe["path"]).status == 200
    flag = re.compile(r"--etcd-servers=https://127\S+,\S+")
    assert flag.findall((programs.ROOT / "docs/kubernetes.md").read_text()) == flag.findall(
        (DEPLOY / "kubeadm/config.yaml").read_text()
    )
    api = start(ApiServer(pki, [], *flag.findall(text)))
    api.kubectl("create", "configmap", "greeting", "--from-literal=text=hello")
    assert "hello" in api.kubectl("get", "configmap/greeting", "--output=yaml").stdout
    assert {event["listener"] for event in proxy.events("watch")} == set(proxy.addresses)

    for name in ("apiserver-etcd-client", "etcd-server"):
        programs.run("kubeadm", "certs", "renew", name, f"--config={pki.directory / 'kubeadm.yaml'}")
    for name in proxy.addresses:
        proxy.wait_for("certificates", listener=name, action="reloaded")
    assert not proxy.events("internal_error")
    assert [finding for finding in proxy.events("finding") if finding["severity"] != "info"] == []

    # Taking it out: the API server goes back to etcd first.
    api.stop()
    direct = start(ApiServer(pki, [cluster[0].address]))
    assert proxy.stop() == 0
    assert "hello" in direct.kubectl("get", "configmap/greeting", "--output=yaml").stdout
