import os
import pickle
import subprocess
import sys

import psutil
import pytest
import torch

from galley.cluster import threads, worker_process
from galley.errors import RunError
from galley.pickling import dumps
from galley.plan.placement import WorkerSpec
from galley.platform import PLATFORMS
from support import faults
from support.models import start_trainer
from support.runs import SMALL


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (faults.die_on_rank_1, "Rank 1 died during the update, with signal SIGKILL"),
        (
            faults.raise_on_rank_1,
            r"(?s)Rank 1 failed during the update.*from rank 0, rank 2.*planted",
        ),
    ],
)
def test_a_lost_rank_is_named_with_its_phase_and_nothing_stays(checkpoint, fault, expected):
    workers, _ = start_trainer(checkpoint, devices=3)
    processes = workers.call("asking", faults.process_id)
    with pytest.raises(RunError, match=expected):
        workers.call("the update", fault)
    assert not any(map(psutil.pid_exists, processes))
    with pytest.raises(RunError, match="ended in mid-task, before asking"):
        workers.call("asking", faults.process_id)


def test_a_late_rank_is_named(checkpoint):
    workers, _ = start_trainer(checkpoint, devices=2)
    workers.pool.timeout_seconds = 3
    with pytest.raises(RunError, match=r"during sampling, .* from rank 1\."):
        workers.call("sampling", faults.stall_on_rank_1)


@pytest.mark.slow
def test_ranks_do_not_rerun_a_users_script_and_end_with_it(tmp_path):
    (tmp_path / "script.py").write_text(
        "import galley\nprint('script started')\n"
        f"galley.train(galley.load_recipe('qwen3/tiny', {SMALL!r} + "
        "['cluster.devices_per_node=2', 'run.steps=100000']))"
    )
    command = [sys.executable, "-u", "script.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as driver:
        seen = []
        while not (seen and seen[-1].startswith("step 2/")):
            seen.append(driver.stdout.readline())
            assert seen[-1], seen
        children = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    assert seen.count("script started\n") == 1
    assert len(children) >= 2
    _, alive = psutil.wait_procs(children, timeout=60)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


def test_tensors_cross_the_wire_whole_and_a_view_goes_without_its_storage():
    large = torch.arange(1e5)
    sent = [large[5:9], large.view(-1, 4)[:3].T, large[7], large[:0], large[:3] > 1]
    message = dumps(sent)
    assert len(message) < 2000
    torch.testing.assert_close(pickle.loads(message), sent, rtol=0, atol=0)
    others = [torch.ones(2, dtype=torch.bfloat16), torch.ones(2, requires_grad=True)]
    received = pickle.loads(dumps(others))
    torch.testing.assert_close(received, others, rtol=0, atol=0)
    assert received[1].requires_grad


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """A host that lets this process use 48 cores. Returns a function that writes its cgroups."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(48), raising=False)
    monkeypatch.setattr(threads, "CGROUPS", tmp_path)
    monkeypatch.setattr(threads, "OWN_CGROUPS", tmp_path / "own")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return write


V1 = {"own": "3:cpuset:/other\n2:cpu,cpuacct:/unseen/pod", "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 48),
        ({"own": "0::/", "cpu.max": "max 100000"}, 48),
        ({"own": "0::/", "cpu.max": "6400000 100000"}, 48),
        ({"own": "0::/", "cpu.max": "1650000 100000"}, 16),
        ({"own": "0::/pod/ray", "pod/cpu.max": "400000 50000", "pod/ray/cpu.max": "max 1"}, 8),
        (V1 | {"cpu/cpu.cfs_quota_us": "1200000"}, 12),
        (V1 | {"cpu/cpu.cfs_quota_us": "-1"}, 48),
    ],
)
def test_usable_cores_respect_affinity_and_a_containers_limit(cgroups, files, cores):
    cgroups(files)
    assert threads.usable_cores() == cores


@pytest.mark.parametrize(
    ("name", "variable", "expected"),
    [("cuda", "1", [12]), ("ascend", None, [12]), ("cuda", "5", []), ("cpu", "1", [])],
)
def test_an_accelerators_rank_gets_its_share_of_the_cores(
    cgroups, name, variable, expected, monkeypatch
):
    platform, counts = PLATFORMS[name], []
    monkeypatch.setattr(type(platform), "claim_device", lambda *_: torch.device("cpu"))
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if variable:
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
    # Node 0 has four devices: two ranks with a colocated replica, and a replica of its own.
    ranks = [WorkerSpec("rank", n, n // 2, range(n % 2, n % 2 + 1)) for n in range(4)]
    replicas = [WorkerSpec("replica", n, 0, range(2 * n, 2 * n + 2)) for n in range(2)]
    worker_process.join(
        worker_process.Launch(platform, [*ranks, *replicas], False, ()), ranks[0], None
    )
    assert counts == expected
