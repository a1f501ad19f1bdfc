"""The built-in sampler's kept prefixes. Every response is held to transformers' whole sequence."""

import gc
import math
import weakref
from contextlib import closing
from itertools import count
from random import Random

import numpy as np
import pytest
import torch

from galley import load_recipe
from galley.model.causal import CausalModel
from galley.ops.verify.reference import plain_model
from galley.run.inputs import open_source
from galley.sampler.builtin import decoding, mixers
from galley.sampler.builtin.engine import BuiltinEngine
from galley.sampler.builtin.sampler import BuiltinSampler
from galley.sampler.engine import Changes, Request, SamplingParams
from support import engines
from support.models import padded_log_probs, start_trainer
from support.runs import exported, train, without_timing

NEW = 4
PARAMS = SamplingParams(NEW, frozenset())


def text(length, seed):
    """Returns random tokens. Those of different seeds differ from the first on."""
    return (seed, *Random(seed).choices(range(256), k=length - 1))


SYSTEM, TOOLS = text(70, 0), text(40, 1)
A, B, C, D = (text(length, seed) for seed, length in enumerate([9, 2, 1, 20], 2))


@pytest.fixture(scope="module", params=["qwen3", "qwen3_8"])
def folder(request, tmp_path_factory):
    """The tiny hybrid's decay is slow, so a wrong state shows many tokens later."""
    recipe = load_recipe(f"{request.param}/tiny")
    return open_source(recipe, tmp_path_factory.mktemp("prefixes") / "model").folder


class Bench:
    """Holds an engine, and counts the tokens that its model reads other than by decoding."""

    def __init__(self, folder, monkeypatch):
        self.workers, self.trainer = start_trainer(folder, {"weight_decay": 1.0})
        (self.model,) = self.workers.call("asking", lambda worker: worker.objects["policy"].model)
        self.reference, self.rows, self.ids = plain_model(folder), [], count()
        forward = CausalModel.forward

        def counted(model, tokens, positions, mixer):
            if isinstance(mixer, mixers.PrefillMixer):
                self.rows.append(len(tokens))
            return forward(model, tokens, positions, mixer)

        monkeypatch.setattr(CausalModel, "forward", counted)
        self.start()

    def start(self, cache_bytes=2**30, prefill_tokens=256):
        self.engine = BuiltinEngine(self.model, self.workers.platform, cache_bytes, prefill_tokens)
        with torch.inference_mode():
            self.probe = self.engine._budget.probe
        self.is_recurrent = bool(self.probe.prompt_states)

    def requests(self, prompts):
        return [Request(n := next(self.ids), prompt, PARAMS, n, n) for prompt in prompts]

    def prefilled(self, *prompts):
        """Samples each prompt as its own group, and returns how many tokens were prefilled."""
        self.rows.clear()
        requests = self.requests(prompts)
        outputs = self.engine.generate(Changes(requests, [], math.inf))
        outputs.sort(key=lambda output: output.request_id)
        self.sequences = [self.checked(*pair) for pair in zip(requests, outputs, strict=True)]
        return sum(self.rows)

    def checked(self, request, output):
        tokens = torch.tensor([*request.prompt, *output.tokens])
        with torch.no_grad():
            logits = self.reference(tokens[None]).logits[0, len(request.prompt) - 1 : -1]
        expected = logits.double().log_softmax(-1)[range(len(logits)), output.tokens]
        assert np.abs(expected.numpy() - output.log_probs).max() < 2e-5
        return tuple(tokens.tolist())


@pytest.fixture
def bench(folder, monkeypatch):
    return Bench(folder, monkeypatch)


def test_prompts_that_arrive_together_compute_each_token_of_their_tree_once(bench, monkeypatch):
    monkeypatch.setattr(mixers, "QUERIES_AT_ONCE", 16)
    bench.start(prefill_tokens=48)
    prompts = [SYSTEM + TOOLS + A, SYSTEM + D, SYSTEM + TOOLS + B, SYSTEM, SYSTEM + C, SYSTEM + D]
    assert bench.prefilled(*prompts) == len(SYSTEM + TOOLS + A + B + C + D)
    assert max(bench.rows[1:]) <= 48


def test_a_later_prompt_goes_on_from_a_kept_prefix(bench):
    assert bench.prefilled(SYSTEM + A) == len(SYSTEM + A)
    # Nothing showed the first prompt where another would branch off, so it kept no state there.
    assert bench.prefilled(SYSTEM + B) == len(SYSTEM + B if bench.is_recurrent else B)
    assert bench.prefilled(SYSTEM + C, SYSTEM + D) == len(C + D)
    assert bench.prefilled(SYSTEM + A) == 0
    assert bench.prefilled(SYSTEM[:50]) == (50 if bench.is_recurrent else 1)


def test_each_turn_computes_only_what_is_new(bench):
    bench.prefilled(TOOLS, TOOLS, SYSTEM)
    for replies in ([A, (), D], [C, B, ()]):
        turns = [history + reply for history, reply in zip(bench.sequences, replies, strict=True)]
        # The model has yet to read each response's last token.
        assert bench.prefilled(*turns) == sum(1 + len(reply) for reply in replies)


def test_a_groups_later_turns_read_one_copy_of_what_all_prompts_begin_with(bench, monkeypatch):
    shapes, window = [], decoding.CacheWindow

    def noted(cache, shape):
        if shape.samples:
            shapes.append(shape)
        return window(cache, shape)

    monkeypatch.setattr(decoding, "CacheWindow", noted)
    # The first to end takes its slot with it, and leaves prompts that have more in common.
    prompts = [SYSTEM, SYSTEM + TOOLS + A, SYSTEM + TOOLS + D, SYSTEM + TOOLS + D]
    requests = [
        Request(n, prompt, SamplingParams(NEW * min(1 + n, 2), frozenset()), n, group=0)
        for n, prompt in enumerate(prompts)
    ]
    for output in bench.engine.generate(Changes(requests, [], math.inf)):
        bench.checked(requests[output.request_id], output)
    assert {shape.common_tokens for shape in shapes} == {len(SYSTEM), len(SYSTEM + TOOLS)}


@pytest.mark.slow
def test_a_short_prefix_is_not_worth_a_pass(bench):
    assert bench.prefilled(D + A, D + B) == len(D + A + D + B)
    assert len(bench.rows) == 1


def test_the_least_recently_used_prefix_makes_way(bench):
    first, second, third = (text(100, seed) for seed in range(3))
    bench.prefilled(first)
    one = engines.kept_bytes(bench.engine)
    bench.start(int(3.25 * one))  # for the cache of one prompt, and for two that are kept
    order = [first, second, first, third, first, second]
    *counts, evicted = (bench.prefilled(prompt) for prompt in order)
    assert counts == [100, 100, 0, 100, 0]
    assert evicted == 100


@pytest.mark.slow
def test_a_full_cache_evicts_everything_and_still_shares(bench):
    prompts = [SYSTEM + text(9, seed) for seed in range(4)]
    shape = bench.engine._budget.best_shape([1] * 4, len(prompts[0]), NEW)
    bench.start(bench.probe.bytes_at(shape))
    bench.prefilled(TOOLS)
    assert engines.kept_bytes(bench.engine)
    assert bench.prefilled(*prompts) == len(SYSTEM) + 4 * 9
    assert bench.rows == [len(SYSTEM), 4 * 9], "all four ran at once"
    assert not engines.kept_bytes(bench.engine)


def test_new_weights_and_sleep_forget_every_prefix(bench):
    bench.prefilled(SYSTEM + A, SYSTEM + B)
    kept = [weakref.ref(tensor) for tensor in engines.kept_tensors(bench.engine)]
    gc.disable()  # the memory must not wait for a collection
    try:
        bench.engine.preempt()
        assert {reference() for reference in kept} == {None}
    finally:
        gc.enable()

    prompts = [SYSTEM + A, SYSTEM + B]
    with closing(BuiltinSampler(bench.workers, bench.trainer, 1.0)) as sampler:
        sampler.load_weights(0)
        sampler.generate(prompts, PARAMS)
        bench.trainer.step(0.2)  # the weight decay changes every weight
        sampler.load_weights(1)
        bench.rows.clear()
        trajectories = sampler.generate(prompts, PARAMS)
    assert sum(bench.rows) == len(SYSTEM + A + B)
    bench.reference.load_state_dict(bench.trainer.weights(), strict=False)
    for t, new in zip(trajectories, padded_log_probs(bench.reference, trajectories), strict=True):
        assert np.abs(new.detach().numpy() - t.log_probs).max() < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("kept_prompts", [2.5, 6, 1000])
def test_requests_that_branch_from_each_other_at_random_stay_within_the_budget(bench, kept_prompts):
    bench.prefilled(text(200, 0))
    budget = int(kept_prompts * engines.kept_bytes(bench.engine))
    bench.start(budget, prefill_tokens=64)
    engine, random, known, requests, asked = bench.engine, Random(0), [SYSTEM, TOOLS], {}, 0
    bench.rows.clear()
    while len(requests) < 60 or engine._is_busy():
        prompts = []
        for _ in range(random.choice([0, 1, 1, 4]) if len(requests) < 60 else 0):
            base = random.choice(known[-8:])
            cut = random.choice([180, 180, random.randint(1, len(base))])
            prompts.append(base[:cut] + random.choice([(), C, B, A, D]))
        new = bench.requests(prompts)
        requests |= {request.id: request for request in new}
        known, asked = known + prompts, asked + sum(map(len, prompts))
        leaving = [number for number in requests if random.random() < 0.02]
        for output in engine.generate(Changes(new, leaving, 0)):
            known.append(bench.checked(requests[output.request_id], output))
        in_use = bench.probe.bytes_at(engine._decoder.cache.shape) if engine._decoder else 0
        assert in_use + engines.kept_bytes(engine) <= budget
    assert sum(bench.rows) < asked


@pytest.mark.slow
def test_a_resumed_run_lacks_no_prefix_that_validation_left(tmp_path):
    keys = [f"data.system_prompt={'Count well. ' * 4}", "data.max_prompt_tokens=128"]
    keys += ["validation.every=1", "optimizer.schedule=constant"]
    unbroken = train(tmp_path / "unbroken", *keys, "run.steps=2", recipe="qwen3_8/tiny")
    for steps in (1, 2):
        resumed = train(tmp_path / "resumed", *keys, f"run.steps={steps}", recipe="qwen3_8/tiny")
    assert without_timing(resumed.metrics) == without_timing(unbroken.metrics)
    torch.testing.assert_close(exported(resumed), exported(unbroken), rtol=0, atol=0)
