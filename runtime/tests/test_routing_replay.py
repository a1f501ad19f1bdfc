"""Under routing replay, the trainer sends each token to the experts that the sampler chose."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

import galley
from galley.algorithms.losses import LikelihoodLoss
from galley.model.source import SourceModel
from galley.ops.verify import comparison
from galley.ops.verify.reference import (
    make_samples,
    make_tree_samples,
    plain_gradients,
    plain_model,
    plain_scores,
    with_planted_routes,
    worst_relative_error,
)
from galley.ops.verify.rehearsal import rehearse
from galley.packing.batch import pack
from galley.packing.tree import PrefixTree
from galley.run.available_hardware import device_named, fit_of
from galley.sampler.base import SamplingParams
from galley.sampler.builtin.sampler import BuiltinSampler
from support.adapters import layout_keys, small_model
from support.models import start_trainer
from support.routes import check_a_runs_routes, chosen_by_transformers
from support.runs import small_recipe, train
from support.sessions import open_session, trainers_of

REPLAY = "trainer.routing_replay=true"
SAMPLES = make_samples((1, 40), (1, 2, 30)) + make_tree_samples()


def full(*case):
    return pytest.param(*case, marks=pytest.mark.full)


def planted(samples, config, unused=2):
    """Sends token t in layer l to the experts from t + 3l on, among all but the last `unused`."""
    layers, top_k = np.arange(config["num_hidden_layers"]), np.arange(config["num_experts_per_tok"])
    used = config["num_experts"] - unused

    def routes(tokens):
        return ((tokens[:, None, None] + 3 * layers[:, None] + top_k) % used).astype(np.uint8)

    return [replace(sample, routes=routes(sample.inputs())) for sample in samples]


@pytest.mark.parametrize(
    ("layout", "normalizes"),
    [
        ("fsdp 1", True),
        ("fsdp 1 recompute=true packing=false", False),
        pytest.param("megatron 2 tp=2 ep=2 recompute=true", True, marks=pytest.mark.slow),
        full("fsdp 2", True),
        full("fsdp 2 cp=2 recompute=true", True),
        full("megatron 2 ep=2", False),
        full("megatron 8 tp=2 pp=2 cp=2", True),
        full("megatron 8 tp=2 pp=2 cp=2 ep=2 recompute=true", True),
        full("megatron 4 pp=2 vpp=2 ep=2 recompute=true", True),
        full("megatron 4 tp=2 ep=2 etp=2 packing=false", True),
    ],
)
def test_both_passes_use_exactly_the_planted_experts(layout, normalizes, tmp_path):
    base = small_model("qwen3_moe", tmp_path / "base", layout)
    config = SourceModel(base).config | {"norm_topk_prob": normalizes}
    (base / "config.json").write_text(json.dumps(config))
    model, samples = plain_model(base), planted(SAMPLES, config)
    expected = plain_scores(model, samples).outputs.float()
    (-expected.mean()).backward()
    keys = [f"model.path={base}", REPLAY, "trainer.tokens_per_microbatch=96", *layout_keys(layout)]
    with open_session(small_recipe(tmp_path, *keys), tmp_path) as session:
        policy = trainers_of(session)["policy"]
        result = policy.accumulate(samples, LikelihoodLoss([None] * len(samples), len(expected)))
        gradients = policy.gradients()
    torch.testing.assert_close(torch.cat(result.outputs), expected, rtol=0, atol=2e-4)
    assert (expected - plain_scores(model, SAMPLES).outputs).abs().max() > 0.05
    assert worst_relative_error(gradients, plain_gradients(model)) < 1e-4
    # These hold whatever the reference does: no token was sent to the last two experts.
    for name, gradient in gradients.items():
        if ".experts." in name or (name.endswith("mlp.gate.weight") and normalizes):
            has_gradient = gradient.flatten(1).any(1).tolist()
            assert has_gradient == [True] * (len(gradient) - 2) + [False] * 2, name
    assert result.observations["moe/idle_experts"] == 2 / config["num_experts"]
    own = np.concatenate([chosen_by_transformers(model, sample) for sample in samples])
    differs = (np.sort(own) != np.sort(np.concatenate([s.routes for s in samples]))).any(2)
    assert result.observations["moe/routing_disagreement"] == pytest.approx(differs.mean())


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("megatron 2 ep=2 recompute=true", marks=pytest.mark.slow),
        full("megatron 4 ep=2 etp=2"),
    ],
)
def test_a_rank_whose_experts_get_no_token_takes_part_in_both_passes(layout, tmp_path):
    base = small_model("qwen3_moe", tmp_path / "base", layout)
    model, config = plain_model(base), SourceModel(base).config
    samples = planted(SAMPLES, config, unused=config["num_experts"] // 2)
    expected = plain_scores(model, samples).outputs.float()
    (-expected.mean()).backward()
    keys = [f"model.path={base}", REPLAY, "trainer.tokens_per_microbatch=96", *layout_keys(layout)]
    with open_session(small_recipe(tmp_path, *keys), tmp_path) as session:
        policy = trainers_of(session)["policy"]
        result = policy.accumulate(samples, LikelihoodLoss([None] * len(samples), len(expected)))
        assert worst_relative_error(policy.gradients(), plain_gradients(model)) < 1e-4
    assert result.observations["moe/idle_experts"] == 0.5


def test_the_disagreement_counts_the_routes_that_were_changed(tmp_path):
    base = small_model("qwen3_moe", tmp_path / "base")
    model, (first, second) = plain_model(base), make_samples((40,), (11, 21))
    routes = chosen_by_transformers(model, first)
    _, policy = start_trainer(base, routing_replay=True)
    agreeing = policy.score([replace(first, routes=routes[..., ::-1]), second])
    assert agreeing.observations["moe/routing_disagreement"] == 0
    expected = plain_scores(model, [first, second]).outputs.float()
    torch.testing.assert_close(torch.cat(agreeing.outputs), expected, rtol=0, atol=2e-4)
    routes[:5, -1, 0] = [min({*range(16)} - {*row}) for row in routes[:5, -1].tolist()]
    observed = policy.score([replace(first, routes=routes), second]).observations
    assert observed["moe/routing_disagreement"] == 5 / routes[..., 0].size


def test_samples_share_a_prefix_only_as_far_as_their_routes_agree():
    config = {"vocab_size": 272, "num_hidden_layers": 2, "num_experts": 8, "num_experts_per_tok": 2}
    samples = with_planted_routes(make_samples((100,), (5, 5)), config)
    assert PrefixTree.of(samples, 4096).tokens == 108
    samples[1].routes[60, 1, 1] ^= 1
    batch = pack(PrefixTree.of(samples, 4096), multiple=16)
    assert batch.computed_tokens == 108 + 40
    for sample, spans in zip(samples, batch.spans, strict=True):
        places = np.concatenate([np.arange(*span) for span in spans])
        assert (batch.replay.routes[places] == sample.routes).all()
        assert batch.tokens[places].tolist() == sample.inputs().tolist()
    assert batch.replay.has_route.tolist() == [True] * 148 + [False] * 12


def test_the_builtin_sampler_reports_routes_through_shared_prefixes_and_a_small_cache(tmp_path):
    base = small_model("qwen3_moe", tmp_path / "base")
    workers, policy = start_trainer(base, routing_replay=True)
    stem, model = make_samples((50,), (1,))[0].prompt, plain_model(base)
    params = SamplingParams(12, frozenset(range(0, 272, 7)))
    with closing(BuiltinSampler(workers, policy, 2**-11)) as sampler:
        sampler.load_weights(0)
        first = sampler.generate([(3,), stem, (*stem, 1, 2), (*stem[:40], 9)], params, samples=4)
        later = sampler.generate([(*t.prompt, *t.response.tolist(), 5) for t in first], params)
    for trajectory in (*first, *later):
        assert trajectory.routes.dtype == np.uint8
        assert (trajectory.routes == chosen_by_transformers(model, trajectory)).all()


@pytest.mark.full
@pytest.mark.parametrize(
    "keys",
    [
        ["cluster.devices_per_node=2"],
        ["cluster.devices_per_node=2", "rollout.placement=split"],
    ],
    ids=str,
)
def test_routes_survive_turns_pauses_and_stop_strings(keys, tmp_path):
    check_a_runs_routes(tmp_path, *keys)


@pytest.mark.full
def test_replay_lowers_the_mismatch_in_bfloat16(tmp_path):
    base = small_model("qwen3_moe", tmp_path / "base")

    def run(replays):
        keys = [f"model.path={base}", "trainer.dtype=bfloat16", "rollout.max_new_tokens=32"]
        keys += [f"trainer.routing_replay={replays}", "rollout.prompts_per_step=8"]
        return train(tmp_path / replays, *keys, "optimizer.lr=1e-5").metrics[1:]

    without, replayed = run("false"), run("true")
    errors = [np.mean([step["train/gen_kl_error"] for step in run]) for run in (without, replayed)]
    shares = [step["moe/routing_disagreement"] for step in replayed]
    print(f"gen_kl_error {errors[0]:.2e} -> {errors[1]:.2e}; disagreement {np.mean(shares):.4f}")
    assert errors[1] < 0.8 * errors[0]
    assert all(0 < share < 0.5 for share in shares)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("tiny", "megatron 4 tp=2 pp=2 ep=2 model.router_aux_loss_coef=0.01 lora.rank=4"),
        ("tiny-ppo", "fsdp 2 dtype=bfloat16"),
        ("tiny-agent", "fsdp 1 rollout.max_staleness=1"),
        ("tiny-distill", "megatron 2 ep=2"),
    ],
)
def test_replay_verifies_and_rehearses(name, layout):
    keys = [REPLAY, *layout_keys(layout), "model.trim=null"]
    recipe = galley.load_recipe(f"qwen3_moe/{name}", keys)
    verdict = comparison.verify(recipe)
    assert verdict.passed, verdict
    assert all("moe/routing_disagreement" in step for step in rehearse(recipe))


@pytest.mark.parametrize(
    ("name", "message"),
    [("qwen3/tiny", "has no experts"), ("qwen3_moe/tiny-sft", "samples nothing")],
)
def test_replay_is_refused_where_there_is_nothing_to_replay(name, message):
    with pytest.raises(galley.InputError, match=message):
        fit_of(galley.load_recipe(name, [REPLAY]), device_named("h100"))
