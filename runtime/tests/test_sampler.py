from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from galley import InputError, load_recipe
from galley.ops.verify.reference import make_samples, plain_model
from galley.run.inputs import open_source
from galley.sampler import router
from galley.sampler.base import SamplingParams
from galley.sampler.builtin import engine
from galley.sampler.builtin.draw import draw_batch
from galley.sampler.builtin.sampler import BuiltinSampler
from galley.seeds import derive_seed
from support import engines, faults
from support.models import OPEN_GROUPS, padded_log_probs, start_trainer

STOPS = frozenset(range(0, 273, 9))
PROMPTS = [sample.prompt for sample in make_samples([1, 5, 33, 18, 3], [1])]
BYTES_A_TOKEN = 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, dim, float32


def start(checkpoint, temperature=1.0, cache_gib=1.0):
    workers, trainer = start_trainer(checkpoint, temperature=temperature)
    sampler = BuiltinSampler(workers, trainer, cache_gib)
    OPEN_GROUPS.append(sampler)
    sampler.load_weights(0)
    return trainer, sampler


def generate(checkpoint, sampling, *, samples=4, seed=0, cache_gib=1.0, prompts=PROMPTS):
    trainer, sampler = start(checkpoint, sampling.temperature or 1.0, cache_gib)
    seeds = [100 * seed + i for i in range(len(prompts))]
    return trainer, sampler.generate(prompts, sampling, samples, seeds)


def responses(trajectories):
    return dict(enumerate(t.response.tolist() for t in trajectories))


def largest_error(trajectories, log_probs):
    sampled = np.concatenate([trajectory.log_probs for trajectory in trajectories])
    return np.abs(torch.cat(log_probs).detach().numpy() - sampled).max()


def test_log_probs_equal_transformers(checkpoint):
    _, trajectories = generate(checkpoint, SamplingParams(20, STOPS, temperature=0.7))
    expected = padded_log_probs(plain_model(checkpoint), trajectories, 0.7)
    assert largest_error(trajectories, expected) < 2e-5


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 5},
        {"top_p": 0.6},
        {"top_k": 20, "top_p": 0.9, "temperature": 1.3},
        {"top_k": 999},
    ],
    ids=str,
)
def test_trainer_scores_the_distribution_that_was_sampled(checkpoint, settings):
    trainer, trajectories = generate(checkpoint, SamplingParams(20, STOPS, **settings))
    assert largest_error(trajectories, trainer.score(trajectories).outputs) < 2e-5


def test_tokens_follow_the_distribution_that_transformers_truncates(checkpoint):
    sampling = SamplingParams(1, STOPS, temperature=0.7, top_k=12, top_p=0.8)
    _, trajectories = generate(checkpoint, sampling, samples=4000, prompts=PROMPTS[1:2])
    logits = plain_model(checkpoint)(torch.tensor(PROMPTS[1:2])).logits[:, -1].detach() / 0.7
    expected = TopPLogitsWarper(0.8)(None, TopKLogitsWarper(12)(None, logits))[0].softmax(0)
    counts = Counter(int(trajectory.response[0]) for trajectory in trajectories)
    assert sorted(counts) == expected.nonzero()[:, 0].tolist()
    assert max(abs(count / 4000 - expected[token]) for token, count in counts.items()) < 0.025


def test_greedy_equals_transformers_generate(checkpoint):
    _, trajectories = generate(checkpoint, SamplingParams(12, STOPS, temperature=0.0), samples=1)
    model = plain_model(checkpoint)
    for t in trajectories:
        prompt = torch.tensor([t.prompt])
        expected = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=12,
            eos_token_id=list(STOPS),
        )
        assert t.response.tolist() == expected[0, len(t.prompt) :].tolist()


def test_every_stop_token_ends_a_response_and_is_trained(checkpoint, monkeypatch):
    trajectories, sample = [], BuiltinSampler.sample

    async def sample_and_note(*arguments, **keys):
        trajectories.append(await sample(*arguments, **keys))

    monkeypatch.setattr(BuiltinSampler, "sample", sample_and_note)
    generate(checkpoint, SamplingParams(10, STOPS), samples=16)
    for t in trajectories:
        assert not STOPS & set(t.response[:-1])
        assert t.stop_reason == ("stop" if t.response[-1] in STOPS else "length")
        assert t.stop_reason == "stop" or len(t.response) == 10
        assert t.loss_mask.all()
    assert len({t.response[-1] for t in trajectories if t.stop_reason == "stop"}) > 5
    lengths = [len(t.response) for t in trajectories]
    assert lengths == sorted(lengths), "each is returned as it finishes"


def test_one_seed_repeats_and_others_differ(checkpoint):
    first, again, other = (
        responses(generate(checkpoint, SamplingParams(8, frozenset()), seed=seed)[1])
        for seed in (0, 0, 1)
    )
    assert first == again
    assert len({tuple(tokens) for tokens in [*first.values(), *other.values()]}) == 40


@pytest.mark.parametrize("cached_tokens", [52, 170, 330])
def test_a_small_cache_gives_the_same_samples(checkpoint, cached_tokens, monkeypatch):
    sampling, budget = SamplingParams(20, STOPS), cached_tokens * BYTES_A_TOKEN
    _, roomy = generate(checkpoint, sampling)
    caches, prefilled, batches = [], [], []
    prefill, decode = engine.BuiltinEngine._prefill, engine.Decoder.__call__

    def watched_prefill(self, prompts, cache):
        caches.append(cache)
        prefilled.extend(prompt.tokens for prompt in prompts)
        return prefill(self, prompts, cache)

    def watched_decode(self, batch, *rest):
        batches.append([len(sample.tokens) for sample in batch])
        return decode(self, batch, *rest)

    monkeypatch.setattr(engine.BuiltinEngine, "_prefill", watched_prefill)
    monkeypatch.setattr(engine.Decoder, "__call__", watched_decode)
    trainer, cramped = generate(checkpoint, sampling, cache_gib=budget / 2**30)

    assert responses(cramped) == responses(roomy)
    assert largest_error(cramped, trainer.score(cramped).outputs) < 2e-5
    held = [*caches[-1].prompt_heads.values(), *caches[-1].sample_heads.values()]
    assert sum(tensor.nbytes for tensor in held) <= budget
    assert prefilled == PROMPTS, "each prompt once"
    assert sum(map(len, batches)) == sum(t.own_tokens for t in cramped), "finished samples leave"
    if cached_tokens > 52:
        assert any(len(set(ages)) > 1 for ages in batches), "waiting samples join running ones"


@pytest.mark.parametrize(
    ("family", "cache_bytes"), [("qwen3", 2**30), ("qwen3", 50_000), ("qwen3_8", 160_000)]
)
def test_requests_that_come_and_go_draw_what_each_draws_alone(family, cache_bytes, tmp_path):
    """The small caches have room for only one of the longest samples, so that others queue."""
    source = open_source(load_recipe(f"{family}/tiny"), tmp_path / "model")
    workers, _ = start_trainer(source.folder)
    (model,) = workers.call("asking", lambda worker: worker.objects["policy"].model)
    builtin = engine.BuiltinEngine(model, workers.platform, cache_bytes, 64)
    engines.assert_each_is_as_if_alone(engines.serve_at_random(builtin, seed=0), builtin)


def test_a_pause_changes_no_token(checkpoint, monkeypatch):
    sampling = SamplingParams(40, frozenset(), top_k=50)
    _, unbroken = generate(checkpoint, sampling, samples=1)
    monkeypatch.setattr(router, "SECONDS_PER_CALL", 0)  # each call is one step
    trainer, sampler = start(checkpoint)
    futures = sampler.loop.start(
        sampler.sample(prompt, sampling, seed=derive_seed(seed, 0))
        for seed, prompt in enumerate(PROMPTS)
    )
    pool = trainer._ranks.workers.pool
    pool.wait(*sampler.loop.start([sampler.sample((1,), SamplingParams(2, STOPS), seed=0)]))
    sampler.load_weights(1)
    paused = [pool.wait(future) for future in futures]
    assert [set(trajectory.policy_versions) for trajectory in paused] == [{0, 1}] * len(PROMPTS)
    assert responses(paused) == responses(unbroken)
    assert largest_error(paused, trainer.score(paused).outputs) < 2e-5


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_one_rank_serves_again_after_a_step_is_cut_short(checkpoint, error, monkeypatch):
    sampling = SamplingParams(8, STOPS)
    _, sampler = start(checkpoint)
    expected = responses(sampler.generate(PROMPTS, sampling))
    with monkeypatch.context() as patch:
        patch.setattr(engine, "draw_batch", Mock(side_effect=error))
        for _ in range(router.CALLS_IN_FLIGHT):
            with pytest.raises(error):
                sampler.generate(PROMPTS, sampling)
    assert responses(sampler.generate(PROMPTS, sampling)) == expected


def test_a_cache_too_small_for_one_sample_is_refused(checkpoint):
    with pytest.raises(InputError, match=r"rollout\.cache_gib"):
        generate(checkpoint, SamplingParams(20, STOPS), cache_gib=51 * BYTES_A_TOKEN / 2**30)


@pytest.mark.parametrize(
    "layout", [{"devices": 2}, {"backend": "megatron", "devices": 4, "tp": 2, "cp": 2}], ids=str
)
def test_replicas_draw_what_one_device_draws_and_follow_the_trainer(checkpoint, layout):
    sampling = SamplingParams(8, STOPS, temperature=0.7, top_k=150, top_p=0.99)
    workers, trainer = start_trainer(checkpoint, {"weight_decay": 1.0}, 0.7, **layout)
    sampler = BuiltinSampler(workers, trainer, 1.0)
    OPEN_GROUPS.append(sampler)

    def error_now():
        trajectories = sampler.generate(PROMPTS, sampling, 4)
        return largest_error(trajectories, trainer.score(trajectories).outputs)

    sampler.wake_weights()
    workers.call("spoiling", faults.fill_replica_with_nan)
    sampler.load_weights(0)
    sampler.wake_cache()
    assert responses(sampler.generate(PROMPTS, sampling, 4)) == responses(
        generate(checkpoint, sampling)[1]
    )
    assert error_now() < 2e-5
    trainer.step(0.2)
    assert error_now() > 0.1, "a skipped sync shows"
    awake = workers.call("counting", faults.tensor_bytes)[0]
    sampler.sleep()
    # Counted before the weights are gathered, since gloo frees its buffers a moment late.
    asleep = workers.call("counting", faults.tensor_bytes)[0]
    assert awake - asleep >= sum(weight.nbytes for weight in trainer.weights().values())
    sampler.wake_weights()
    sampler.load_weights(1)
    sampler.wake_cache()
    assert error_now() < 2e-5


def test_the_tokens_of_a_very_unlikely_block_are_drawn_alike():
    logits = torch.zeros(3, 128)
    logits[1] = -15  # this block is a few of float32's steps wide
    uniforms = np.random.default_rng(0).uniform(0.5 - 1e-7, 0.5 + 1e-7, 4000)
    params = [SamplingParams(1, STOPS)] * 4000
    drawn = draw_batch(logits.flatten().expand(4000, -1), uniforms.tolist(), params)
    counts = Counter(draw.token for draw in drawn if 128 <= draw.token < 256)
    assert len(counts) == 128
    assert max(counts.values()) < 3 * counts.total() / 128
