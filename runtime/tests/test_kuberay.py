"""The options of `galley submit --kuberay`: placement, RDMA, patches and warnings."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from typer.testing import CliRunner

from galley.cli import app
from galley.errors import InputError
from galley.hardware import HARDWARE

ROOT = Path(__file__).parents[2]
TWO_NODES = ("cluster.nodes=2", "cluster.devices_per_node=2")
PATCH = """\
metadata:
  annotations: {env: "on"}
spec:
  hostNetwork: yes
  nodeSelector: {env: prod}
  imagePullSecrets: [{name: registry}]
  containers:
    - name: monitor
      image: monitor:1
    - name: ray
      env:
        - {name: HF_HOME, value: /data/hub}
        - {name: RAY_USAGE_STATS_ENABLED, $patch: delete}
        - {name: NCCL_IB_HCA, value: mlx5}
      envFrom: null
      volumeMounts:
        - {name: data, mountPath: /data}
        - {name: keys, mountPath: /keys}
  volumes:
    - {name: shm, emptyDir: {sizeLimit: 99Gi}}
    - {name: data, nfs: {server: files.example, path: /export}}
    - {name: keys, secret: {secretName: keys, defaultMode: 0400}}
"""
EVERY_OPTION = (
    *TWO_NODES,
    *("--rdma-resource=rdma/ib", "--rdma-resource=example.com/rail-1=4"),
    *("--node-selector=example.com/gpu=yes", "--node-selector=rack=010"),
    *("--toleration=dedicated=rl:NoSchedule", "--toleration=spot"),
    *("--deadline-minutes=240", "--queue-minutes=30", "--backoff-limit=2"),
)


def invoke(*arguments):
    return CliRunner().invoke(app, ["submit", "qwen3/tiny", *arguments], catch_exceptions=False)


@pytest.fixture
def submit(tmp_path, monkeypatch):
    """Returns the RayJob as kubectl reads it, which is as YAML 1.1; and the warnings."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HF_ENDPOINT", raising=False)

    def run(*arguments, patches=()):
        for number, patch in enumerate(patches):
            Path(f"{number}.yaml").write_text(patch)
            arguments += (f"--pod-patch={number}.yaml",)
        result = invoke("--kuberay", *arguments)
        assert result.exit_code == 0, result.output
        yaml = YAML(typ="safe", pure=True)
        yaml.version = (1, 1)
        return yaml.load(result.stdout.split("\n---\n")[1]), result.stderr.splitlines()

    return run


def pod_of(job):
    cluster = job["spec"]["rayClusterSpec"]
    head = cluster["headGroupSpec"]["template"]
    assert all(group["template"] == head for group in cluster.get("workerGroupSpecs", ()))
    return head


def by_name(entries):
    return {entry["name"]: entry for entry in entries}


def ray_patch(container, spec=""):
    return f"spec: {{containers: [{{name: ray, {container}}}], {spec}}}"


def test_the_options_reach_every_pod(submit):
    job, warnings = submit(*EVERY_OPTION)
    spec = pod_of(job)["spec"]
    (ray,) = spec["containers"]
    assert ray["resources"]["limits"].items() >= {("rdma/ib", 1), ("example.com/rail-1", 4)}
    assert ray["resources"]["requests"] == ray["resources"]["limits"]
    assert ray["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    assert spec["nodeSelector"] == {"example.com/gpu": "yes", "rack": "010"}
    assert spec["tolerations"] == [
        {"key": "dedicated", "operator": "Equal", "value": "rl", "effect": "NoSchedule"},
        {"key": "spot", "operator": "Exists"},
    ]
    assert (job["spec"]["backoffLimit"], warnings) == (2, [])


def test_the_wait_for_pods_is_not_taken_from_the_deadline(submit):
    spec = submit(*EVERY_OPTION)[0]["spec"]
    assert (spec["preRunningDeadlineSeconds"], spec["activeDeadlineSeconds"]) == (1800, 16200)
    spec = submit("--deadline-minutes=100")[0]["spec"]
    assert (spec["preRunningDeadlineSeconds"], spec["activeDeadlineSeconds"]) == (6000, 12000)


def test_nodes_avoid_each_other_and_the_submitter_follows_them(submit):
    job, _ = submit(*EVERY_OPTION, patches=[PATCH, ray_patch("image: other:2")])
    pod, submitter = pod_of(job), job["spec"]["submitterPodTemplate"]
    apart = pod["spec"]["affinity"]["podAntiAffinity"]
    (hosts,) = apart["requiredDuringSchedulingIgnoredDuringExecution"]
    assert hosts["topologyKey"] == "kubernetes.io/hostname"
    assert hosts["labelSelector"]["matchLabels"] == pod["metadata"]["labels"]
    assert job["metadata"]["name"] in pod["metadata"]["labels"].values()
    assert "metadata" not in submitter  # with that label, it could not share a node's host
    beside = submitter["spec"]["affinity"]["podAffinity"]
    assert beside["preferredDuringSchedulingIgnoredDuringExecution"][0]["podAffinityTerm"] == hosts
    for key in ("nodeSelector", "imagePullSecrets"):
        assert submitter["spec"][key] == pod["spec"][key]
    tolerated = [toleration["key"] for toleration in submitter["spec"]["tolerations"]]
    assert tolerated == ["dedicated", "spot", "nvidia.com/gpu"]
    assert submitter["spec"]["containers"][0]["image"] == "other:2"


def test_a_patch_merges_by_name(submit):
    before, pod = pod_of(submit()[0]), pod_of(submit(patches=[PATCH])[0])
    ray, monitor = pod["spec"]["containers"]
    assert (ray["name"], ray["image"], monitor["name"]) == ("ray", "galley:cuda", "monitor")
    assert {variable["name"]: variable["value"] for variable in ray["env"]} == {
        "GALLEY_PLATFORM": "cuda",
        "HF_HOME": "/data/hub",
        "NCCL_IB_HCA": "mlx5",
    }
    assert "envFrom" not in ray
    volumes = by_name(pod["spec"]["volumes"])
    assert volumes.keys() == by_name(before["spec"]["volumes"]).keys() | {"data", "keys"}
    assert by_name(ray["volumeMounts"]).keys() == volumes.keys()
    assert volumes["shm"]["emptyDir"] == {"medium": "Memory", "sizeLimit": "99Gi"}
    assert volumes["keys"]["secret"]["defaultMode"] == 0o400
    assert pod["spec"]["hostNetwork"] is True
    assert pod["metadata"]["annotations"] == {"env": "on"}


@pytest.mark.skipif(not shutil.which("kubectl"), reason="compares with kubectl")
def test_a_patch_gives_what_kubectl_gives(submit, tmp_path):
    def unordered(value):
        if isinstance(value, list):
            return sorted(map(unordered, value), key=lambda v: json.dumps(v, sort_keys=True))
        return {k: unordered(v) for k, v in value.items()} if isinstance(value, dict) else value

    kind = {"apiVersion": "v1", "kind": "Pod"}
    Path("pod.json").write_text(json.dumps(kind | pod_of(submit(*EVERY_OPTION)[0])))
    ours = kind | pod_of(submit(*EVERY_OPTION, patches=[PATCH])[0])
    command = ["kubectl", "patch", "--local", "-f", "pod.json", "--patch-file=0.yaml", "-o=json"]
    no_cluster = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    theirs = json.loads(subprocess.check_output(command, env=no_cluster))
    assert unordered(ours) == unordered(theirs)


def test_a_patch_undoes_no_option_and_leaves_a_valid_pod(submit):
    patch = ray_patch(
        "securityContext: {capabilities: {add: [SYS_PTRACE]}}, envFrom: [{secretRef: {name: b}}],"
        "env: [{name: HF_HOME, valueFrom: {configMapKeyRef: {name: c, key: d}}}],"
        "resources: {limits: {memory: 9Gi}, requests: {cpu: 3}}",
        "tolerations: [{key: third}], volumes: [{name: shared, nfs: {server: e, path: /f}}]",
    )
    spec = pod_of(submit(*EVERY_OPTION, patches=[patch])[0])["spec"]
    ray = spec["containers"][0]
    assert ray["securityContext"]["capabilities"]["add"] == ["IPC_LOCK", "SYS_PTRACE"]
    assert [source["secretRef"]["name"] for source in ray["envFrom"]] == ["galley", "b"]
    assert [each["key"] for each in spec["tolerations"]] == ["dedicated", "spot", "third"]
    assert by_name(ray["env"])["HF_HOME"].keys() == {"name", "valueFrom"}
    assert by_name(spec["volumes"])["shared"].keys() == {"name", "nfs"}
    assert ray["resources"]["requests"] == ray["resources"]["limits"] | {"cpu": 3, "memory": "9Gi"}
    replacing = "spec: {tolerations: [{$patch: replace}, {key: only}], affinity: null}"
    spec = pod_of(submit(*EVERY_OPTION, patches=[replacing])[0])["spec"]
    assert (spec["tolerations"], spec.get("affinity")) == ([{"key": "only"}], None)


@pytest.mark.parametrize(
    ("patch", "expected"),
    [
        ("", "must hold a pod's 'spec:'"),
        ("containers: []", "must hold a pod's 'spec:'"),
        ("spec: [", "cannot be read as YAML"),
        ("spec: {containers: {name: ray}}", "spec.containers must be a list"),
        ("spec: {affinity: near}", "spec.affinity must be a mapping"),
        ("spec: {volumes: [{emptyDir: {}}]}", "has an entry without a 'name'"),
        ("spec: {volumes: [{name: x, $patch: delete}]}", "no 'x' to delete. It has: shared"),
        ("spec: {$setElementOrder/volumes: []}", "Only '.patch: replace'"),
        ("spec: {nodeSelector: {on: x}}", "Quote it"),
        ("spec: {containers: [{name: ray-head, env: []}]}", "name it 'ray'"),
        ("spec: {containers: [{name: ray, $patch: delete}]}", "must keep 'ray'"),
        (ray_patch("env: [{name: A, value: 1}]"), "the value of A needs quotes"),
        ("spec: {nodeSelector: {gpu: true}}", "gpu in nodeSelector needs quotes"),
        ("metadata: {labels: {team: 123}}", "team in labels needs quotes"),
        ("metadata: null", "must keep the label"),
        (ray_patch("resources: {requests: {memory: 2T}}"), "2T of memory, above the limit"),
        (ray_patch("resources: {limits: {cpu: 900m}, requests: {cpu: 1}}"), "above the limit"),
        (ray_patch("resources: {limits: {memory: 96GB}}"), "'96GB' is no quantity"),
        (ray_patch("volumeMounts: [{name: x, mountPath: /x}]"), "at /x names no volume"),
        (ray_patch("resources: {limits: {nvidia.com/gpu: 8}}"), "set cluster.devices_per_node"),
        (ray_patch("volumeMounts: [{mountPath: /shared, readOnly: true}]"), "read-only"),
        ("spec: {volumes: [{name: shared, emptyDir: {}}]}", "would vanish"),
    ],
)
def test_a_bad_patch_is_refused(submit, patch, expected):
    with pytest.raises(InputError, match=expected):
        submit(patches=[patch])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--rdma-resource=ib", "--rdma-resource 'ib' is not valid. Give DOMAIN/NAME"),
        ("--rdma-resource=rdma/ib=0", "a count of 1 or more"),
        ("--rdma-resource=nvidia.com/gpu", "names the accelerators"),
        ("--node-selector=pool", "as KEY=VALUE"),
        ("--node-selector=a=b,c=d", "one node label"),
        ("--node-selector=a=b --node-selector=a=c", "names a twice"),
        ("--toleration=:NoSchedule", "one taint as KEY"),
        ("--toleration=a:noSchedule", "Did you mean 'NoSchedule'"),
        ("--pod-patch=absent.yaml", "--pod-patch absent.yaml cannot be read"),
        ("--device-resource=gpu", "as in nvidia.com/gpu"),
        ("--volume-claim=My_Claim", "--volume-claim 'My_Claim' is not valid"),
        ("--image=", "--image is empty"),
        ("model.revision=main trainer.backend=megatron trainer.tp=3", "TP"),
        ("--secret=a/b", "--secret 'a/b' is not valid"),
        ("run.dir=../outside", "would vanish"),
        ("run.dir=/shared/a/../../tmp/x", "would vanish"),
        ("run.dir=/dev/shm/run", "would vanish"),
    ],
)
def test_a_bad_option_is_refused(submit, arguments, expected):
    with pytest.raises(InputError, match=expected):
        submit(*arguments.split())


@pytest.mark.parametrize("number", ["--queue-minutes=0", "--backoff-limit=-1"])
def test_a_number_out_of_range_is_refused(number):
    assert invoke("--kuberay", number).exit_code == 2


@pytest.mark.parametrize(
    "option",
    ["rdma-resource", "node-selector", "toleration", "pod-patch", "queue-minutes", "backoff-limit"],
)
def test_an_option_for_kuberay_is_refused_without_it(option):
    with pytest.raises(InputError, match=f"--{option} has no effect without --kuberay"):
        invoke("--slurm", f"--{option}=1")


@pytest.mark.parametrize(
    ("way", "option"),
    [
        ((), "address"),
        *((("--slurm",), option) for option in ("hardware", "device-resource")),
        *(
            (("--kuberay",), option)
            for option in ("image", "volume-claim", "secret", "node-selector", "toleration")
        ),
    ],
)
def test_a_line_end_in_an_option_is_refused(way, option):
    with pytest.raises(InputError, match=f"--{option} .* holds a line end"):
        invoke(*way, f"--{option}=gpu\n#SBATCH --nodes=9")


def test_slurm_takes_one_resource_with_its_type():
    assert (
        "--gres=gpu:a100_3g.20gb:1\n"
        in invoke("--slurm", "--device-resource=gpu:a100_3g.20gb").output
    )
    with pytest.raises(InputError, match=r"Give NAME\[:TYPE\]"):
        invoke("--slurm", "--device-resource=gpu --nodes=9")


def test_folders_globs_and_lists_of_local_data_are_announced_and_a_template_is_not(submit):
    Path("shards").mkdir()
    for name in ("shards/a.jsonl", "chat.jinja"):
        Path(name).touch()
    keys = (
        "data.train=shards",
        "data.validation=[shards/*.jsonl]",
        "data.chat_template=chat.jinja",
    )
    named = [line.partition(",")[0].rpartition(" ")[2] for line in submit(*keys)[1]]
    assert named == [str(Path(name).absolute()) for name in ("shards", "shards/*.jsonl")]


def test_what_an_mcp_server_needs_and_the_job_lacks_is_announced(submit):
    for name in ("sent.py", "program.py", "server.js", "rows.db"):
        Path(name).touch()
    commands = "[python, sent.py, --db=rows.db, a/b], [./program.py], [node, server.js, absent.py]"
    warnings = submit(f"agent.mcp_servers=[{commands}, 'http://tools/a.py']")[1]
    named = [line.partition(",")[0].rpartition(" ")[2] for line in warnings]
    anchored = [str(Path(name).absolute()) for name in ("program.py", "server.js")]
    assert named == [*anchored, "absent.py", "rows.db"]


def test_each_path_that_the_pods_lack_is_announced(submit, tmp_path):
    for name in ("here.csv", "words.txt"):
        Path(name).touch()
    sources = "here.csv, in/absent.jsonl, /shared/a.csv, /shared/../b.csv, /shared-2/c.csv"
    sources += ", /data/d.csv, owner/name@train, first_digit"
    keys = (
        "model.path=/models/mine",
        f"data.train={json.dumps([{'source': source} for source in sources.split(', ')])}",
        "data.validation=/data/e.csv",
        "reward.arguments={words: words.txt, separator: /, unit: km/h}",
    )

    def missing(*arguments, patches=()):
        warnings = submit(*keys, *arguments, patches=patches)[1]
        return [line.partition(",")[0].split(" is the local path ") for line in warnings]

    found = missing()
    assert [path for _, path in found] == [
        *("/models/mine", f"{tmp_path}/here.csv", "in/absent.jsonl", "/shared/../b.csv"),
        *("/shared-2/c.csv", "/data/d.csv", "/data/e.csv", "words.txt"),
    ]
    assert found[-2][0] == "Warning: data.validation"
    assert missing("run.dir=/data/run", patches=[PATCH]) == found[:5] + found[7:]
    mount = "volumeMounts: [{name: models, mountPath: /models}]"
    empty = ray_patch(mount, "volumes: [{name: models, emptyDir: {}}]")
    filled = f"spec: {{initContainers: [{{name: fetch, image: fetch, {mount}}}]}}"
    assert (missing(patches=[empty]), missing(patches=[empty, filled])) == (found, found[1:])


def test_only_several_nvidia_nodes_without_rdma_are_warned_of_tcp(submit):
    (warning,) = submit(*TWO_NODES)[1]
    assert "between the 2 nodes will use TCP" in warning
    assert submit()[1] == submit(*TWO_NODES, "--hardware=ascend-a2")[1] == []
    own_resource = ray_patch("resources: {limits: {vpc.amazonaws.com/efa: 4}}")
    host_devices = ray_patch(
        "volumeMounts: [{name: ib, mountPath: /dev/infiniband}]",
        "volumes: [{name: ib, hostPath: {path: /dev/infiniband}}]",
    )
    for patch in (own_resource, host_devices):
        assert submit(*TWO_NODES, patches=[patch])[1] == []


@pytest.mark.parametrize(
    ("endpoint", "forwarded"),
    [
        ("https://mirror.example/hub", "https://mirror.example/hub"),
        ("https://mirror.example/$(HF_TOKEN)", "https://mirror.example/$$(HF_TOKEN)"),
        ("https://me:private@mirror.example", None),
        ("https://private@mirror.example", None),
        ("https://mirror.example?key=private", None),
    ],
)
def test_the_hubs_mirror_is_forwarded_without_a_secret(submit, endpoint, forwarded, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    job, warnings = submit()
    variables = by_name(pod_of(job)["spec"]["containers"][0]["env"])
    assert variables.get("HF_ENDPOINT", {}).get("value") == forwarded
    assert len(warnings) == (forwarded is None)
    assert "private" not in f"{job} {warnings} {invoke('--slurm').output}"


def test_ray_starts_in_the_environment_of_the_cann_image(submit, tmp_path):
    scripts = {
        "ascend-toolkit/set_env.sh": f"export ASCEND_HOME_PATH={tmp_path}/cann-9",
        "cann-9/share/info/ascendnpu-ir/bin/set_env.sh": "export COMPILER=set",
        "nnal/atb/set_env.sh": "export ATB=$1",
    }
    for name, text in scripts.items():
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(text)
    (args,) = pod_of(submit("--hardware=ascend-a3")[0])["spec"]["containers"][0]["args"]
    # KubeRay appends its own commands in this way.
    command = args.replace("/usr/local/Ascend", str(tmp_path)) + " && printenv COMPILER ATB"
    assert subprocess.check_output(["bash", "-c", command], text=True) == "set\n--cxx_abi=1\n"
    Path("nnal/atb/set_env.sh").unlink()
    assert subprocess.run(["bash", "-c", command], capture_output=True).stdout == b"set\n"


def test_the_workflows_script_creates_the_job_and_reports_its_end(tmp_path):
    (tmp_path / "kubectl").write_text(
        '#!/bin/sh\ncase "$*" in\n  create*) echo configmap/a; echo rayjob.ray.io/a ;;\n'
        "  *jobDeploymentStatus*) echo Complete ;;\n  *jobStatus*) echo SUCCEEDED ;;\nesac\n"
    )
    (tmp_path / "kubectl").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    output = subprocess.check_output([ROOT / "ci/rayjob", "run", "a.yaml"], env=variables)
    assert output == b"rayjob.ray.io/a: Complete, SUCCEEDED\n"


@pytest.mark.full
@pytest.mark.skipif("RAYJOB_CRD" not in os.environ, reason="needs KubeRay's ray.io_rayjobs.yaml")
def test_manifests_fit_kuberays_schema(submit):
    import jsonschema

    def closed(schema):
        """kubectl refuses the fields that a schema does not list."""
        if not isinstance(schema, dict):
            return schema
        result = {key: closed(value) for key, value in schema.items()}
        is_object = schema.get("type") == "object" and "properties" in schema
        return result | {"additionalProperties": False} if is_object else result

    versions = YAML(typ="safe").load(Path(os.environ["RAYJOB_CRD"]))["spec"]["versions"]
    schema = closed(by_name(versions)["v1"]["schema"]["openAPIV3Schema"])
    validator = jsonschema.Draft4Validator(schema)
    for hardware in HARDWARE:
        for arguments, patches in (((), ()), (EVERY_OPTION, ()), (EVERY_OPTION, [PATCH])):
            validator.validate(submit(f"--hardware={hardware}", *arguments, patches=patches)[0])
    assert not validator.is_valid(submit(patches=["spec: {hostNetwrok: true}"])[0])
