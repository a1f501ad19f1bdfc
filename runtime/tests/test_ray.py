"""The ray launcher and `galley submit`, on real Ray."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import ray

import galley
from galley.cluster.group import RemoteObject, WorkerGroup
from galley.errors import InputError, RunError
from galley.journal import read_journal
from galley.model.source import SourceModel
from galley.plan.placement import Placement
from galley.recipe import schema
from galley.recipe.rollout import Rollout
from galley.trainer.workers import start_workers
from support import faults
from support.ray_cluster import free_port, kill_tree, ray_cluster, two_hosts, wait_for
from support.runs import SMALL, cli, train, without_timing

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

TWO_NODES = ["cluster.launcher=ray", "cluster.nodes=2"]


@pytest.fixture(scope="module")
def nodes():
    with ray_cluster("--num-cpus=2", "--num-cpus=2", dashboard=True) as cluster:
        yield cluster


@pytest.fixture
def attached(nodes, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", nodes.address)
    yield nodes
    wait_for(lambda: not nodes.job_processes(), 60)


def on_ray(checkpoint, rollout=None, run_folder=None, **cluster):
    placement = Placement(schema.Cluster(launcher="ray", **cluster), rollout or Rollout())
    source = SourceModel.open(str(checkpoint))
    return closing(start_workers(placement, schema.Trainer(), source, run_folder=run_folder))


def test_a_submitted_job_trains_on_both_nodes_and_leaves_nothing(nodes, tmp_path):
    assert "(ranks 0-0), 127.0.0.1 (ranks 1-1) (fsdp DP2)" in submit_ppo(nodes, tmp_path)


@pytest.mark.full
@pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="makes network namespaces")
def test_a_job_spans_two_network_namespaces(tmp_path):
    with (
        two_hosts() as hosts,
        ray_cluster("--num-cpus=1", "--num-cpus=1", dashboard=True, hosts=hosts) as nodes,
    ):
        output = submit_ppo(nodes, tmp_path, hosts[0][1])
    assert "192.0.2.1 (ranks 0-0), 192.0.2.2 (ranks 1-1)" in output


def submit_ppo(nodes, tmp_path, prefix=()):
    (tmp_path / "letters.py").write_text("def count(text):\n    return sum(map(ord, text)) % 7\n")
    forwarded = {"GALLEY_PLATFORM": "cpu", "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    (tmp_path / "mine.py").write_text(
        f"import os\nassert {forwarded}.items() <= os.environ.items()\n"
        "from letters import count\n\ndef reward(response, row):\n    return count(response)\n"
    )
    keys = [*SMALL, "reward.function=mine.py:reward", "cluster.nodes=2", "run.dir=run"]
    command = [*prefix, sys.executable, "-m", "galley", "submit", "qwen3/tiny-ppo", *keys]
    command += ["algorithm.critic_warmup_steps=0", f"--address={nodes.dashboard}"]
    with subprocess.Popen(
        command, cwd=tmp_path, env=os.environ | forwarded, stdout=subprocess.PIPE, text=True
    ) as submitter:
        output = ""
        while "Training" not in output:
            line = submitter.stdout.readline()
            assert line, output
            output += line
            (tmp_path / "mine.py").unlink(missing_ok=True)  # the job has its own copy
        busy = [psutil.Process(node.pid).children(recursive=True) for node in nodes.nodes]
        lines = [[" ".join(process.cmdline()) for process in under] for under in busy]
        output += submitter.stdout.read()
    assert submitter.returncode == 0, output
    assert all(any("galley.cluster" in line for line in node) for node in lines)
    assert re.search(r"ppo-qwen3-\S+-2n1d-fsdp-\S+ succeeded", output)
    last = read_journal(tmp_path / "run/metrics.jsonl")[-1]
    assert last["step"] == 3
    assert min(last["train/grad_norm"], last["critic/grad_norm"]) > 0
    wait_for(lambda: not nodes.job_processes(), 60)
    return output


@pytest.mark.full
def test_submit_resumes_and_returns_the_jobs_status(nodes, tmp_path):
    command = ["submit", "qwen3/tiny", *SMALL, f"--address={nodes.dashboard}", "run.dir=run"]
    assert cli(*command, "run.steps=1", cwd=tmp_path).returncode == 0
    assert "Resuming after step 1" in cli(*command, cwd=tmp_path).stdout
    refused = cli(*command, "run.seed=5", cwd=tmp_path)
    assert refused.returncode == 2
    assert "a different recipe" in refused.stdout


@pytest.mark.full
def test_two_nodes_give_the_metrics_of_local_ranks(attached, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    layout = ["trainer.backend=megatron", "trainer.tp=2", "trainer.pp=2"]
    local = train(tmp_path / "local", *layout, "cluster.devices_per_node=4")
    spread = train(tmp_path / "ray", *layout, *TWO_NODES, "cluster.devices_per_node=2")
    assert without_timing(spread.metrics) == without_timing(local.metrics)


@pytest.mark.full
def test_a_private_cluster_gives_the_same_metrics_and_stays_on_loopback(
    checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    local = train(tmp_path / "local", "cluster.devices_per_node=2")
    before = set(psutil.Process().children(recursive=True))
    private = train(tmp_path / "ray", "cluster.devices_per_node=2", "cluster.launcher=ray")
    assert without_timing(private.metrics) == without_timing(local.metrics)
    with on_ray(checkpoint, devices_per_node=2) as workers:
        assert workers.call("asking", faults.home) == [os.environ["HOME"]] * 2
        started = set(psutil.Process().children(recursive=True)) - before
        hosts = {c.laddr.ip for p in started if p.is_running() for c in p.net_connections()}
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert hosts
    wait_for(lambda: all(not p.is_running() or p.status() == "zombie" for p in started), 60)


def test_each_worker_is_a_named_actor_in_the_placement_group(attached, checkpoint):
    with on_ray(checkpoint, nodes=2) as workers:
        processes = workers.call("asking", faults.process_id)
        groups = workers.call("asking", lambda _: ray.util.get_current_placement_group().id.hex())
        group = ray.util.placement_group_table()[groups[0]]
        alive = ray._private.state.actors(actor_state_name="ALIVE").values()
    ranks = sorted((actor for actor in alive if actor["Name"]), key=lambda actor: actor["Name"])
    assert [rank["Name"] for rank in ranks] == [f"galley-{groups[0][:8]}-rank-{n}" for n in (0, 1)]
    assert [(rank["ActorClassName"], rank["Pid"]) for rank in ranks] == [
        ("Rank", process) for process in processes
    ]
    assert groups[0] == groups[1]
    assert {rank["Address"]["NodeID"] for rank in ranks} == {*group["bundles_to_node_id"].values()}


def test_a_batch_that_ranks_share_is_put_once(checkpoint, monkeypatch):
    with on_ray(checkpoint, devices_per_node=4) as workers:
        held = RemoteObject(workers, "set", lambda worker: {worker.rank})
        sizes, put = [], ray.put
        monkeypatch.setattr(ray, "put", lambda task: (sizes.append(len(task)), put(task))[1])
        first, second = [0, 2, bytes(2**20)], [1, 3, bytes(2**21)]
        found = held.scatter(set.intersection, {0: first, 1: first, 2: second, 3: second})
        assert found.result() == [{0}, set(), set(), {3}]
    assert [size // 2**20 for size in sizes] == [1, 2]


def start_a_grandchild(worker):
    """Stands in for vLLM's TP workers, with a process that nothing tells of its parent's end."""
    shell = subprocess.Popen("sleep 600 & echo $!; wait", shell=True, stdout=subprocess.PIPE)
    worker.objects["shell"] = shell
    return [os.getpid(), shell.pid, int(shell.stdout.readline())]


def have_ended(processes):
    try:
        return all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in processes)
    except psutil.NoSuchProcess:
        return False  # it ended between the two questions, so ask again


def test_an_idle_ranks_death_is_named_and_its_children_end(checkpoint):
    rollout = Rollout(engine="vllm", placement="split", devices=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("galley.platform.cpu.CpuPlatform.vllm_problem", lambda _: None)
        starting = on_ray(checkpoint, rollout, devices_per_node=3)
    with starting as workers:
        replicas = WorkerGroup(workers.pool, "replica")
        trees = [t for group in (workers, replicas) for t in group.call("?", start_a_grandchild)]
        processes = [psutil.Process(pid) for tree in trees for pid in tree]
        sampling = replicas.submit("sampling", lambda _: signal.pause())
        os.kill(trees[1][0], signal.SIGKILL)
        with pytest.raises(RunError, match="Rank 1 died during sampling, with signal SIGKILL"):
            sampling.result(60)
        wait_for(lambda: have_ended(processes), 10)


def test_workers_outlast_sigterm_and_a_frozen_one_is_named_and_ended(attached, checkpoint):
    with on_ray(checkpoint, devices_per_node=2) as workers:
        ranks = workers.call("asking", faults.process_id)
        for process in attached.job_processes():
            process.terminate()
        assert workers.call("saving", lambda _: time.sleep(2) or os.getpid()) == ranks
        os.kill(ranks[1], signal.SIGSTOP)
        workers.pool.timeout_seconds = 3
        with pytest.raises(RunError, match=r"No answer during sampling, .* from rank 1\."):
            workers.call("sampling", faults.process_id)
        assert not any(map(psutil.pid_exists, ranks))


def test_the_users_own_connection_stays_open(attached, checkpoint):
    with ray.init(attached.address):
        with on_ray(checkpoint) as workers:
            assert workers.call("asking", lambda worker: worker.rank) == [0]
        assert ray.is_initialized()
        wait_for(lambda: ray.available_resources().get("CPU") == 4 and not attached.job_processes())


DRIVER = """
import sys, time
from test_ray import on_ray, start_a_grandchild
with on_ray(sys.argv[1], devices_per_node=2) as workers:
    started = workers.call("asking", start_a_grandchild)
    print(*sum(started, []), flush=True)
    workers.call("working", lambda _: time.sleep(600))
"""


@pytest.mark.full
@pytest.mark.parametrize("is_private", [False, True], ids=["running", "private"])
def test_nothing_outlives_a_killed_driver(attached, checkpoint, is_private, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local" if is_private else attached.address)
    command = [sys.executable, "-c", DRIVER, checkpoint]
    with subprocess.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE) as driver:
        try:
            processes = [psutil.Process(int(pid)) for pid in driver.stdout.readline().split()]
            children = psutil.Process(driver.pid).children(recursive=True)
        finally:
            driver.kill()
    assert len(processes) == 6
    wait_for(lambda: have_ended(processes), 30)
    wait_for(lambda: have_ended(children), 150)  # Ray's two agents call its dead head for a minute


def test_a_small_cluster_is_reported_with_what_it_has(attached, checkpoint):
    expected = r"Needed: 3 x 2 CPU .* There: 2 at 127.0.0.1, 2 at 127.0.0.1; 4 free"
    with pytest.raises(InputError, match=expected):
        on_ray(checkpoint, nodes=3, devices_per_node=2, wait_minutes=0.02)


def test_a_recipe_for_devices_does_not_take_a_cluster_of_cpus(attached, checkpoint, monkeypatch):
    monkeypatch.delenv("GALLEY_PLATFORM")
    with pytest.raises(InputError, match=r"declares a device.* GALLEY_PLATFORM=ascend"):
        on_ray(checkpoint, platforms=["ascend"])
    monkeypatch.setenv("GALLEY_PLATFORM", "cpu")
    with pytest.raises(InputError, match="Needed: 3 x 1 CPU"):
        on_ray(checkpoint, platforms=["ascend"], nodes=3, wait_minutes=0.001)


def test_a_node_with_other_source_is_refused(attached, checkpoint, tmp_path, monkeypatch):
    shutil.copytree(Path(galley.__file__).parent, tmp_path / "galley")
    with (tmp_path / "galley/trainer/trainer.py").open("a") as file:
        file.write("CHANGED = True\n")
    monkeypatch.setattr(galley, "__file__", str(tmp_path / "galley/__init__.py"))
    with pytest.raises(InputError, match=r"differs.\n  127.0.0.1 has galley \w+, and the .*\nUse"):
        on_ray(checkpoint)


@pytest.mark.full
def test_the_nightly_script_gives_the_nodes_its_own_checkout(attached, tmp_path):
    root, checkout = Path(__file__).parents[2], tmp_path / "checkout"
    for folder in ("runtime/src", "models/qwen3/src"):
        shutil.copytree(root / folder, checkout / folder)
    (checkout / "ci").mkdir()
    shutil.copy(root / "ci/nightly", checkout / "ci")
    (checkout / "runs/nightly").mkdir(parents=True)
    (checkout / "runs/nightly/summary.md").touch()
    with (checkout / "models/qwen3/src/galley_qwen3/__init__.py").open("a") as file:
        file.write("CHANGED = True\n")
    train = [sys.executable, "-m", "galley", "train", "qwen3/tiny", *SMALL, "cluster.launcher=ray"]
    (tmp_path / "hatch").write_text(
        f'#!/bin/sh\nif [ "$4" = run ]; then {shlex.join(train)}; else echo driver; fi\n'
    )
    (tmp_path / "hatch").chmod(0o755)
    variables = os.environ | {"CHOICE": "--suite=x", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run([checkout / "ci/nightly"], env=variables, check=True)
    only_the_driver = variables | {"PYTHONPATH": str(checkout / "models/qwen3/src")}
    mixed = subprocess.run(train, cwd=tmp_path, env=only_the_driver, capture_output=True, text=True)
    assert "127.0.0.1 has galley_qwen3 " in mixed.stderr


@pytest.mark.full
def test_a_folder_that_the_nodes_do_not_share_is_refused(
    attached, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    unshared = Path("/proc/self/cwd")  # another folder for each process
    monkeypatch.setattr(Path, "resolve", lambda path: path)
    with pytest.raises(InputError, match=r"all nodes share(?s:.*)127.0.0.1 does not see /proc"):
        on_ray(checkpoint, run_folder=unshared, nodes=2)


@pytest.mark.full
@pytest.mark.parametrize("launcher", ["local", "ray"])
def test_a_killed_rank_ends_the_run_and_the_same_command_resumes(attached, launcher, tmp_path):
    shape = TWO_NODES if launcher == "ray" else ["cluster.devices_per_node=2"]
    keys = ["train", "qwen3/tiny", *SMALL, *shape, "run.steps=30", "checkpoint.every=2"]
    command = [sys.executable, "-m", "galley", *keys, f"run.dir={tmp_path / 'run'}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as driver:
        wait_for(lambda: list(tmp_path.glob("run/checkpoints/step-*[0-9]")))
        under = psutil.Process(attached.nodes[1].pid if launcher == "ray" else driver.pid)
        mark = "ray::Rank" if launcher == "ray" else "galley.cluster"
        forks = [p for p in under.children(recursive=True) if mark in " ".join(p.cmdline())]
        next(process for process in forks if not process.children()).kill()
        _, errors = driver.communicate(timeout=60)
    assert driver.returncode == 1
    assert re.search(r"Rank [01] died during \S.*, with signal SIGKILL", errors), errors
    assert "Resuming after step" in subprocess.check_output(command, text=True)
    steps = [line["step"] for line in read_journal(tmp_path / "run/metrics.jsonl")]
    assert steps == list(range(31))


@pytest.mark.full
def test_ranks_are_stable_and_a_lost_node_is_named(checkpoint, monkeypatch):
    with ray_cluster("--num-cpus=0", "--num-cpus=2", "--num-cpus=2") as cluster:
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)

        def homes(workers):
            parents = [psutil.Process(p).parents() for p in workers.call("?", faults.process_id)]
            pids = [node.pid for node in cluster.nodes]
            return [next(pids.index(p.pid) for p in chain if p.pid in pids) for chain in parents]

        with on_ray(checkpoint, nodes=2, devices_per_node=2) as workers:
            first = homes(workers)
        assert first in ([1, 1, 2, 2], [2, 2, 1, 1])
        with on_ray(checkpoint, nodes=2, devices_per_node=2) as workers:
            assert homes(workers) == first
            kill_tree(cluster.nodes[first[-1]].pid)
            workers.pool.timeout_seconds = 60
            with pytest.raises(
                RunError, match="Rank 2, rank 3 died during sampling, when the node"
            ):
                workers.call("sampling", faults.process_id)


@pytest.mark.full
@pytest.mark.parametrize(
    ("option", "platform", "variable"),
    [
        ("--num-gpus=6", "cuda", "CUDA_VISIBLE_DEVICES"),
        ('--resources={"NPU":6}', "ascend", "ASCEND_RT_VISIBLE_DEVICES"),
    ],
)
def test_declared_devices_choose_the_platform_and_go_to_the_replicas(
    option, platform, variable, checkpoint, monkeypatch
):
    rollout = Rollout(engine="vllm", placement="split", tp=2, devices=4)
    monkeypatch.delenv("GALLEY_PLATFORM")
    monkeypatch.setenv(variable, "6,7,8,9,10,11")  # Ray then shuffles them
    with ray_cluster(f"--num-cpus=0 {option}") as cluster:
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        with on_ray(checkpoint, rollout, devices_per_node=6) as workers:
            assert workers.platform.name == platform
            seen = WorkerGroup(workers.pool, "replica").call("asking", faults.variables)
    assert [variables[variable] for variables in seen] == ["8,9", "10,11"]


@pytest.mark.full
def test_on_two_nodes_of_eight_devices_the_default_is_the_flagship(tmp_path, monkeypatch):
    monkeypatch.delenv("GALLEY_PLATFORM")
    with ray_cluster("--num-gpus=8", "--num-gpus=8") as cluster:
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # it stops where it would fetch the weights
        errors = cli("train", "--family=qwen3_8", f"run.dir={tmp_path}").stderr
    assert (
        "Using qwen3_8/grpo-qwen3.8-27b-2n8d-megatron-tp4pp2cp2, since the Ray cluster has 2 x 8"
        in errors
    )
