"""The Kustomize manifests build, are restricted, and describe a proxy that really starts."""

import shutil
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import net, programs
from tests.support.cli import RunningProxy
from tests.support.etcd import Etcd, etcdctl, tls_flags

pytestmark = pytest.mark.long

KUBERNETES = programs.ROOT / "deploy/kubernetes"
BUILDS = ["standalone", "sidecar", *sorted(f"overlays/{path.name}" for path in (KUBERNETES / "overlays").iterdir())]


class Build:
    def __init__(self, directory: Path) -> None:
        self.objects = list(yaml.safe_load_all(programs.run("kustomize", "build", directory).stdout))
        (workload,) = self.of_kind("Deployment") + self.of_kind("StatefulSet")
        self.pod = workload["spec"]["template"]
        spec = self.pod["spec"]
        (self.container,) = [c for c in spec["containers"] + spec.get("initContainers", []) if c["name"] == "h2scope"]
        self.ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        self.config_maps = {found["metadata"]["name"]: found["data"] for found in self.of_kind("ConfigMap")}
        self.settings = self.config_maps[self.container["envFrom"][0]["configMapRef"]["name"]]

    def of_kind(self, kind: str) -> list[dict]:
        return [found for found in self.objects if found["kind"] == kind]

    def mount(self, root: Path, secrets: dict[str, dict[str, str]]) -> None:
        """What the kubelet would put in the container's file system."""
        volumes = {volume["name"]: volume for volume in self.pod["spec"]["volumes"]}
        for mount in self.container["volumeMounts"]:
            volume = volumes[mount["name"]]
            if "secret" in volume:
                files = secrets.get(volume["secret"]["secretName"], {})
            else:
                files = self.config_maps.get(volume["configMap"]["name"], {})
            directory = root / mount["mountPath"].lstrip("/")
            directory.mkdir(parents=True)
            for name, text in files.items():
                (directory / name).write_text(text)


def passes(probe, admin):
    if "httpGet" in probe:
        return net.request(admin, probe["httpGet"]["path"]).status == 200
    python, *args = (word.replace("127.0.0.1:9379", admin) for word in probe["exec"]["command"])
    assert python == "python" and admin in args[-1]
    return programs.run(sys.executable, *args, check=False).returncode == 0


def edited(tmp_path, file, edit):
    """A copy of the manifests, in which `edit` has changed the objects in one file."""
    copy = Path(shutil.copytree(KUBERNETES, tmp_path / "kubernetes"))
    objects = list(yaml.safe_load_all((copy / file).read_text()))
    edit(*objects)
    (copy / file).write_text(yaml.safe_dump_all(objects))
    return copy


@pytest.fixture(params=BUILDS)
def build(request):
    return Build(KUBERNETES / request.param)


def test_the_container_starts_a_proxy_that_carries_calls(build, start, certs, tmp_path):
    tls = "H2SCOPE_LISTEN_CERT" in build.settings
    etcd = start(Etcd(tls=certs.server if tls else None, mutual=tls))
    files = {"ca.crt": certs.ca, "tls.crt": certs.server.cert, "tls.key": certs.server.key}
    build.mount(tmp_path, {"h2scope-tls": {name: path.read_text() for name, path in files.items()}})
    env = {name: f"{tmp_path}{value}" if value.startswith("/") else value for name, value in build.settings.items()}
    env |= {"H2SCOPE_LISTEN": "127.0.0.1:0", "H2SCOPE_ADMIN": "127.0.0.1:0", "H2SCOPE_UPSTREAM": etcd.address}
    command, *args = build.container["args"]
    assert command == "run"

    proxy = start(RunningProxy(*args, admin=None, env=env))

    for probe in ("startupProbe", "livenessProbe"):
        assert passes(build.container[probe], proxy.admin)
    etcd.ctl("put", "greeting", "hello")
    assert "hello" in etcdctl(proxy.address, *(tls_flags(certs.client) if tls else ()), "get", "greeting").stdout
    if "H2SCOPE_RULES" in env:
        proxy.wait_for("fault", rule="reset-three-ranges", dry_run=True)
    else:
        assert proxy.ready["faults"] == "off"
    assert proxy.stop() == 0
    assert "exec" not in build.container["startupProbe"] or not passes(build.container["startupProbe"], proxy.admin)


def test_ports_and_selectors_agree(build):
    host, port = net.split(build.settings["H2SCOPE_LISTEN"])
    assert port == build.ports["h2scope"]
    assert net.split(build.settings["H2SCOPE_ADMIN"]) == ("0.0.0.0", build.ports["h2scope-admin"])
    probes = [value for name, value in build.container.items() if name.endswith("Probe")]
    assert probes and all(str(build.ports["h2scope-admin"]) in str(probe) for probe in probes)
    labels = build.pod["metadata"]["labels"].items()
    for service in build.of_kind("Service"):
        assert service["spec"]["selector"].items() <= labels
        assert service["spec"].get("clusterIP") == "None" or service["spec"]["ports"][0]["targetPort"] == port
    assert host == ("0.0.0.0" if build.of_kind("Service") else "127.0.0.1")
    for monitor in build.of_kind("PodMonitor"):
        assert monitor["spec"]["selector"]["matchLabels"].items() <= labels
        assert monitor["spec"]["podMetricsEndpoints"][0]["port"] == "h2scope-admin"


def test_the_container_meets_the_restricted_pod_security_standard(build):
    context = build.container["securityContext"]
    assert context["runAsNonRoot"] and context["readOnlyRootFilesystem"]
    assert context["allowPrivilegeEscalation"] is False
    assert context["capabilities"] == {"drop": ["ALL"]}
    assert context["seccompProfile"] == {"type": "RuntimeDefault"}
    assert set(build.container["resources"]["limits"]) == {"cpu", "memory"}


def test_the_sidecar_is_native_and_leaves_the_rest_of_the_pod_alone(tmp_path):
    copy = Path(shutil.copytree(KUBERNETES, tmp_path / "kubernetes"))
    client = yaml.safe_load((copy / "sidecar/client.yaml").read_text())
    own = client["spec"]["template"]["spec"]
    own |= {"initContainers": [{"name": "migrate", "image": "my-client"}], "volumes": [{"name": "v", "emptyDir": {}}]}
    (copy / "sidecar/client.yaml").write_text(yaml.safe_dump(client))

    build = Build(copy / "sidecar")

    spec = build.pod["spec"]
    assert build.container["restartPolicy"] == "Always"
    assert spec["initContainers"] == [build.container, *own["initContainers"]]  # first, so that they can use it
    assert spec["containers"] == own["containers"]
    assert own["volumes"][0] in spec["volumes"]


def test_the_sidecar_has_no_probe_that_istio_would_send_through_its_own_proxy():
    probes = [value for name, value in Build(KUBERNETES / "sidecar").container.items() if name.endswith("Probe")]
    assert len(probes) == 2 and all("exec" in probe for probe in probes)


@pytest.mark.parametrize("peer", [{}, {"protocol": "TCP"}])
@pytest.mark.parametrize("client", [{}, {"protocol": "TCP"}, {"targetPort": "client"}])
def test_only_the_client_port_is_retargeted_and_a_headless_service_is_not_relied_on(tmp_path, client, peer):
    def as_in_etcds_guide(workload, members, service):
        ports = [{"name": "peer", "port": 2380} | peer, {"name": "client", "port": 2379} | client]
        service["spec"] |= {"clusterIP": "None", "ports": ports}

    overlay = edited(tmp_path, "overlays/beside-server/etcd.yaml", as_in_etcds_guide) / "overlays/beside-server"
    own = overlay / "kustomization.yaml"
    own.write_text(own.read_text().replace("beside-server]", "beside-server, ../../components/istio]"))

    build = Build(overlay)

    services = {service["metadata"]["name"]: service["spec"] for service in build.of_kind("Service")}
    assert sorted(services["etcd"]["ports"], key=lambda port: port["port"]) == [
        client | {"name": "client", "port": 2379, "targetPort": 12379, "appProtocol": "grpc"},
        {"name": "peer", "port": 2380} | peer,
    ]
    inspected = services["inspected-members"]
    assert "clusterIP" not in inspected and inspected["ports"][0]["targetPort"] == build.ports["h2scope"]
    assert inspected["selector"].items() <= build.pod["metadata"]["labels"].items()
    assert not inspected["selector"].items() <= Build(KUBERNETES / "sidecar").pod["metadata"]["labels"].items()


MESHES = pytest.mark.parametrize(
    ("mesh", "annotation"),
    [("linkerd", "config.linkerd.io/skip-inbound-ports"), ("istio", "traffic.sidecar.istio.io/excludeInboundPorts")],
)


@MESHES
def test_each_pod_keeps_its_own_exclusions(tmp_path, mesh, annotation):
    wanted = {"2380": "2380,9379", "2380,2381": "2380,2381,9379", "": "9379", None: "9379"}
    workloads = []
    for number, (ports, kind) in enumerate(zip(wanted, ["StatefulSet", "Deployment"] * 2, strict=True)):
        workload = yaml.safe_load((KUBERNETES / "sidecar/client.yaml").read_text()) | {"kind": kind}
        workload["metadata"]["name"] = f"w{number}"
        workload["spec"]["template"]["metadata"]["annotations"] = {} if ports is None else {annotation: ports}
        workloads.append(workload)
    unlabelled = workloads[0] | {"metadata": {"name": "unlabelled"}}
    shutil.copytree(KUBERNETES / "components", tmp_path / "components")
    (tmp_path / "own.yaml").write_text(yaml.safe_dump_all([*workloads, unlabelled]))
    kustomization = {"resources": ["own.yaml"], "components": ["components/sidecar", f"components/{mesh}"]}
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))

    built = {
        own["metadata"]["name"]: own for own in yaml.safe_load_all(programs.run("kustomize", "build", tmp_path).stdout)
    }

    assert built["unlabelled"] == unlabelled
    for number, ports in enumerate(wanted.values()):
        assert built[f"w{number}"].keys() == unlabelled.keys()
        assert built[f"w{number}"]["spec"]["template"]["metadata"]["annotations"] == {annotation: ports}


@MESHES
def test_only_the_admin_port_bypasses_the_mesh(mesh, annotation):
    build = Build(KUBERNETES / "overlays" / mesh)
    assert build.pod["metadata"]["annotations"] == {annotation: str(build.ports["h2scope-admin"])}


def test_the_manual_s_kustomization_builds(tmp_path):
    manual = (programs.ROOT / "docs/deploy.md").read_text()
    shutil.copytree(KUBERNETES, tmp_path / "kubernetes")
    shutil.copy(KUBERNETES / "sidecar/client.yaml", tmp_path / "my-workload.yaml")
    (tmp_path / "kustomization.yaml").write_text(manual.split("```yaml\n")[1].split("```")[0])

    build = Build(tmp_path)

    assert build.settings["H2SCOPE_UPSTREAM"] == "my-etcd:2379"
    assert build.container["image"] == "registry.example.com/h2scope:0.1.0"
