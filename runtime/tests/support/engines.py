"""What tests plant in a sampler's engines, to run them a step at a time and to make them fail."""

import math
import os
import signal
import time
from random import Random

from galley.sampler.builtin import cache
from galley.sampler.engine import Changes, Request, SamplingParams
from support.ray_cluster import wait_for

PLACES = 2


class Gate:
    """Lets an engine take only the steps that it is given, and notes the prompts that reach it."""

    def __init__(self, worker):
        cache.MAX_SAMPLES = PLACES
        self._engine = engine = worker.objects["sampler"]
        self._add, engine._add = engine._add, self._noted_add
        self._step, engine._step = engine._step, self._gated_step
        self.reset()

    def reset(self):
        self._steps, self._prompts = 0, []

    def allow(self, steps):
        self._steps = steps

    def steps_left(self):
        return self._steps

    def prompts(self):
        return self._prompts

    def is_empty(self):
        if hasattr(self._engine, "_llm"):  # vLLM's own count, since ours could be wrong
            scheduler = self._engine._llm.llm_engine.engine_core.engine_core.scheduler
            return not scheduler.get_num_unfinished_requests()
        return self._engine._decoder is None and not self._engine._is_busy()

    def _noted_add(self, requests):
        self._prompts += [request.prompt for request in requests]
        self._add(requests)

    def _gated_step(self):
        if not self._steps:
            time.sleep(0.05)
            return []
        self._steps -= 1
        return self._step()


def pause_while(file, worker):
    engine = worker.objects["sampler"]
    step = engine._step
    engine._step = lambda: (time.sleep(0.01) or []) if file.exists() else step()


def fail_in_a_step(fault, worker):
    if worker.rank == 0:
        worker.objects["sampler"]._step = fault


def divide_by_zero():
    raise ZeroDivisionError("planted")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def meet_inside(name, method, mine, theirs, worker):
    """Makes an object's next call of `method` announce itself, and wait for another's."""
    held = worker.objects[name]
    original = getattr(held, method)

    def meeting(*arguments):
        setattr(held, method, original)
        mine.touch()
        wait_for(theirs.exists)
        return original(*arguments)

    setattr(held, method, meeting)


def serve_at_random(engine, seed):
    """Gives an engine mixed requests between its steps, and cancels some.

    Returns each request that finished, with its output.
    """
    random, requests, cancelled, outputs = Random(seed), [], [], []
    settings = [{}, {"temperature": 0.7, "top_k": 20}, {"temperature": 0.0}]
    for step in range(30):
        new = []
        for _ in range(random.choice([0, 0, 1, 3])):
            group = random.randrange(1 + step // 3)  # later prompts and responses are longer
            params = SamplingParams(
                random.randint(1, 4 + step // 2), frozenset(), **random.choice(settings)
            )
            prompt, number = tuple(range(group, 2 + 4 * group)), len(requests) + len(new)
            new.append(Request(number, prompt, params, number, group))
        finished = {output.request_id for output in outputs}
        leaving = [r.id for r in requests if r.id not in finished and random.random() < 0.02]
        requests += new
        cancelled += leaving
        outputs += engine.generate(Changes(new, leaving, 0))
    outputs += engine.generate(Changes([], [], math.inf))
    assert sorted(o.request_id for o in outputs) == sorted({*range(len(requests))} - {*cancelled})
    return [(requests[output.request_id], output) for output in outputs]


def assert_each_is_as_if_alone(served, engine):
    for request, output in served:
        (alone,) = engine.generate(Changes([request], [], math.inf))
        assert output.tokens.tolist() == alone.tokens.tolist()
        assert abs(output.log_probs - alone.log_probs).max() < 2e-5


def kept_tensors(engine):
    """Returns the tensors of a built-in engine's prefixes, found without its own account."""
    nodes = [engine._prefixes._root]
    for node in nodes:
        nodes += node.children.values()
    return [tensor for node in nodes for tensor in (*node.heads.values(), *node.states.values())]


def kept_bytes(engine):
    return sum(tensor.untyped_storage().nbytes() for tensor in kept_tensors(engine))
