"""The sampler as a server, on both engines. A gate decides when an engine may take a step."""

import asyncio
from collections import defaultdict
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import pytest

from galley.cluster.group import RemoteObject, WorkerGroup
from galley.errors import RunError, WorkerLost
from galley.ops.verify.reference import make_samples
from galley.run.resources import POLICY, trainer_spec
from galley.sampler.base import RequestGroup, SamplingParams
from galley.sampler.start import start_sampler
from galley.trainer.trainer import Trainer
from support import engines
from support.engines import PLACES, Gate
from support.ray_cluster import wait_for
from support.runs import small_recipe
from support.sessions import open_job

TWO_REPLICAS = {
    "builtin": ["cluster.devices_per_node=2"],
    "vllm": [
        "rollout.engine=vllm",
        "rollout.placement=split",
        "rollout.devices=2",
        "cluster.devices_per_node=3",
        f"rollout.vllm_arguments={{max_num_seqs: {PLACES}}}",
    ],
}
VLLM = pytest.param("vllm", marks=pytest.mark.vllm)
LONG, SHORT, UNLIMITED = 40, 3, -1
# Each prompt has several of vLLM's cache blocks, so that a stale prefix cache would show.
A, B, C, D, E, F = (sample.prompt for sample in make_samples([40, 41, 42, 43, 44, 45], [1]))


class Server:
    """Holds a sampler that is awake, its trainer, and a gate before each of its engines."""

    def __init__(self, job, recipe, policy, sampler):
        self.job, self.recipe, self.policy, self.sampler = job, recipe, policy, sampler
        role = "replica" if recipe.rollout.engine == "vllm" else "rank"
        self.replicas = WorkerGroup(job.workers.pool, role)
        self.gates = RemoteObject(self.replicas, "gate", Gate)
        self.version, self.futures, self.groups = 0, [], defaultdict(RequestGroup)
        self.wake()

    def wake(self):
        self.sampler.wake_weights()
        self.sampler.load_weights(self.version)
        self.sampler.wake_cache()

    def ask(self, *prompts, tokens=LONG, group="one"):
        params = SamplingParams(tokens, frozenset())
        group = group and self.groups[group]
        futures = self.sampler.loop.start(
            self.sampler.sample(prompt, params, seed=len(prompt), group=group) for prompt in prompts
        )
        self.futures += futures
        return futures

    def arrived(self, count):
        """Waits until so many requests have reached the engines, and returns each one's prompts."""
        wait_for(lambda: sum(map(len, self.gates.call(Gate.prompts))) >= count)
        return self.gates.call(Gate.prompts)

    def run(self, steps):
        """Waits until the first replica has taken so many steps, or has nothing left to do."""
        self.gates.call(Gate.allow, steps)
        call = self.gates.call
        wait_for(lambda: not call(Gate.steps_left)[0] or call(Gate.is_empty)[0])

    def finish(self, *futures, steps=UNLIMITED):
        self.gates.call(Gate.allow, steps)
        return [future.result(timeout=120) for future in futures]

    def cancel(self, *futures):
        for future in futures:
            future.cancel()
        (behind_them,) = self.sampler.loop.start([asyncio.sleep(0)])
        behind_them.result()


@contextmanager
def open_server(engine, folder):
    recipe = small_recipe(
        folder, *TWO_REPLICAS[engine], "optimizer.weight_decay=1", f"rollout.max_new_tokens={LONG}"
    )
    with open_job(recipe, folder / "base") as job:
        policy = job.start_trainer(POLICY)
        with closing(start_sampler(job.workers, policy, recipe)) as sampler:
            yield Server(job, recipe, policy, sampler)


@pytest.fixture(scope="module", params=["builtin", VLLM])
def shared_server(request, tmp_path_factory):
    with open_server(request.param, tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.cancel(*shared_server.futures)
    wait_for(lambda: all(shared_server.gates.call(Gate.is_empty)))
    shared_server.gates.call(Gate.reset)


def errors(trainer, trajectory):
    return np.abs(trainer.score([trajectory]).outputs[0].numpy() - trajectory.log_probs)


def test_a_request_joins_the_running_batch(server):
    (first,) = server.ask(A)
    server.arrived(1)
    server.run(5)
    (late,) = server.ask(B, tokens=SHORT)
    server.arrived(2)
    server.run(10)
    trajectories = [late.result(timeout=120)]
    assert not first.done()
    # It has these few steps left only if it went on beside the late one. vLLM may need one more.
    trajectories += server.finish(first, steps=LONG - 15 + 1)
    assert [len(trajectory.response) for trajectory in trajectories] == [SHORT, LONG]
    assert max(errors(server.policy, trajectory).max() for trajectory in trajectories) < 2e-4


def test_cancelling_a_running_and_a_queued_request_makes_room(server):
    running, staying, queued = server.ask(A, B, C)
    (last,) = server.ask(D, tokens=SHORT)
    server.arrived(4)
    server.run(10)
    assert not last.done(), "every place is taken"
    server.cancel(running, queued)
    server.finish(last, steps=20)
    assert not staying.done()
    (trajectory,) = server.finish(staying)
    assert errors(server.policy, trajectory).max() < 2e-4
    assert server.gates.call(Gate.is_empty) == [True, True]


def test_requests_that_are_cancelled_while_paused_do_not_go_on(server):
    preempted = server.ask(A, B, E)  # the last is still queued
    server.arrived(3)
    server.run(5)
    server.sampler.sleep()
    assert server.gates.call(Gate.is_empty) == [True, True]
    unsent, staying = server.ask(C, D, tokens=SHORT)
    server.cancel(*preempted, unsent)
    server.wake()
    server.finish(staying)
    assert server.gates.call(Gate.prompts) == [[A, B, E, D], []]


def test_requests_that_had_begun_go_on_before_one_that_was_queued(server):
    server.ask(A, B, C)
    server.arrived(3)
    server.run(5)
    server.sampler.sleep()
    server.wake()
    first, second, last = server.arrived(6)[0][3:]
    assert (first[: len(A)], second[: len(B)], last) == (A, B, C)


def test_each_token_has_the_version_and_the_log_probability_of_the_weights_that_drew_it(server):
    job, old = server.job, server.version
    before = Trainer(job.workers, "reference", trainer_spec(server.recipe, job.source, frozen=True))
    futures = server.ask(A, B, C)
    server.arrived(3)
    server.run(10)
    server.policy.step(0.2)  # the weight decay changes every weight
    server.version += 1
    server.sampler.load_weights(server.version)
    *running, queued = trajectories = server.finish(*futures)
    assert all(9 <= (t.policy_versions == old).sum() <= 10 for t in running)
    assert set(queued.policy_versions) == {old + 1}
    for trajectory in trajectories:
        versions = trajectory.policy_versions
        assert versions.tolist() == sorted(versions)
        assert (len(versions), versions[-1]) == (LONG, old + 1)
        by_version = np.stack([errors(before, trajectory), errors(server.policy, trajectory)])
        assert by_version[versions - old, range(LONG)].max() < 2e-4
        assert by_version[1 - (versions - old), range(LONG)].mean() > 1e-2, "the versions differ"


def test_a_request_goes_to_the_least_busy_replica(server):
    crowd = server.ask(A, B, C)
    server.ask(D, E, group=None)
    assert server.arrived(5) == [[A, B, C], [D, E]]
    server.ask(F, group=None)
    assert server.arrived(6)[1] == [D, E, F]
    server.ask(A, group=None)
    server.arrived(7)
    server.cancel(*crowd)
    server.ask(B, C, group=None)
    assert server.arrived(9) == [[A, B, C, A, B, C], [D, E, F]]


def test_a_group_stays_on_its_replica_although_another_is_idle(server):
    server.ask(A, A)
    server.arrived(2)
    server.run(3)
    server.ask(A, B)
    server.ask(C, group="another")
    assert server.arrived(5) == [[A, A, A, B], [C]]


def test_a_later_turn_returns_to_its_groups_replica_until_a_pause(server):
    (crowd,) = server.ask(A, group=None)
    server.finish(*server.ask(B, tokens=SHORT, group="episode"), steps=SHORT + 2)
    server.cancel(crowd)
    server.finish(*server.ask(C, tokens=SHORT, group="episode"))
    server.sampler.sleep()
    server.wake()
    server.finish(*server.ask(D, tokens=SHORT, group="episode"))
    assert server.arrived(4) == [[A, D], [B, C]]


@pytest.mark.parametrize("shared_server", [VLLM], indirect=True)
def test_a_trainer_call_and_a_sampler_call_are_under_way_together_under_split(server, tmp_path):
    """Neither call goes on until the other has begun, so one after the other they would fail."""
    scoring, sampling = tmp_path / "scoring", tmp_path / "sampling"
    meet = engines.meet_inside
    server.job.workers.call("planting", partial(meet, POLICY, "compute", scoring, sampling))
    server.replicas.call("planting", partial(meet, "sampler", "_step", sampling, scoring))
    futures = server.ask(A, B, tokens=SHORT, group=None)
    server.policy.score(make_samples([3], [2]))
    assert [len(trajectory.response) for trajectory in server.finish(*futures)] == [SHORT] * 2
    assert sorted(tmp_path.iterdir()) == [sampling, scoring], "both calls went through the meeting"


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (engines.divide_by_zero, RunError, r"(?s) 0 failed during sampler\.generate.*planted"),
        (engines.die, WorkerLost, r" 0 died during .*SIGKILL"),
    ],
    ids=["exception", "death"],
)
@pytest.mark.parametrize(
    "engine", ["builtin", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.full])]
)
def test_an_engines_failure_reaches_every_waiter(engine, fault, error, message, tmp_path):
    with open_server(engine, tmp_path) as server:
        server.sampler.sleep()
        server.replicas.call("planting", partial(engines.fail_in_a_step, fault))
        waiters = [*server.ask(A, B, C), *server.ask(D, group="on the sound replica")]
        server.wake()
        for future in waiters:
            with pytest.raises(error, match=message):
                future.result(timeout=120)
        with pytest.raises(error, match=message):
            server.ask(E)[0].result(timeout=120)
