import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import galley
from galley.algorithms.losses import PolicyLoss, PolicyTarget, UpdateSize
from galley.family.tensors import count_parameters
from galley.model.trim import trim_model
from galley.ops.verify.reference import make_samples, plain_model, worst_relative_error
from galley.recipe.algorithms import Grpo
from galley.recipe.model import Trim
from galley.testing import Conformance
from galley_qwen3_moe import FAMILY
from support.models import start_trainer
from support.runs import REWARDS, exported, train

MODEL = "Qwen/Qwen3-30B-A3B"
# Also for an answer that happens to open <think>.
CONSTANT_REWARD = (REWARDS + "constant", "reward.failure_score=0.35")


class TestQwen3Moe(Conformance):
    recipe = "qwen3_moe/tiny"
    agent_recipe = "qwen3_moe/tiny-agent"


@pytest.fixture
def small(tmp_path):
    trim_model(MODEL, Trim(params=300_000), tmp_path / "small", revealing=True)
    return tmp_path / "small"


def test_published_size():
    assert count_parameters(FAMILY.tensors(FAMILY.published[MODEL])) == 30_532_122_624


def test_per_expert_and_fused_tensors_load_and_export_in_their_own_form(small, tmp_path):
    model = plain_model(small)
    fused = shutil.copytree(small, tmp_path / "fused")
    save_file(model.state_dict(), fused / "model.safetensors")
    model.save_pretrained(small)
    for folder, marker in ((small, "experts.3.up_proj.weight"), (fused, "experts.gate_up_proj")):
        stored = load_file(folder / "model.safetensors")
        assert f"model.layers.1.mlp.{marker}" in stored
        torch.testing.assert_close(
            start_trainer(folder)[1].weights(), model.state_dict(), rtol=0, atol=0
        )
        run = train(tmp_path / f"run-{folder.name}", f"model.path={folder}", "run.steps=0")
        torch.testing.assert_close(exported(run), stored, rtol=0, atol=0)


def test_one_missing_expert_is_named(small, tmp_path):
    tensors = load_file(small / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.7.up_proj.weight"]
    save_file(tensors, small / "model.safetensors")
    with pytest.raises(galley.InputError, match=r"experts\.7\.up_proj\.weight is missing"):
        start_trainer(small)


def test_no_auxiliary_loss_unless_the_recipe_asks(tmp_path):
    def step(name, *overrides):
        return train(
            tmp_path / name, *CONSTANT_REWARD, *overrides, recipe="qwen3_moe/tiny"
        ).metrics[1]

    # The KL term keeps every group from being skipped, and has no gradient at step 1.
    assert step("inherited", "algorithm.kl_coef=0.1")["train/grad_norm"] == 0
    assert step("asked", "model.router_aux_loss_coef=0.01")["train/grad_norm"] > 0
    with pytest.raises(galley.InputError, match="has no experts"):
        train(tmp_path / "dense", "model.router_aux_loss_coef=0.01")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tokens_per_microbatch": 60, "recompute": True},
        {"packing": False},
        {"devices": 4, "cp": 2},
        pytest.param(
            {
                "backend": "megatron",
                "devices": 8,
                "tp": 2,
                "pp": 2,
                "cp": 2,
                "ep": 2,
                "recompute": True,
            },
            marks=pytest.mark.full,
        ),
    ],
    ids=str,
)
def test_auxiliary_loss_and_load_equal_their_definition(small, settings):
    model, samples = plain_model(small), make_samples()
    losses, loads = [], 0
    for sample in samples:
        tokens = torch.tensor([[*sample.prompt, *sample.response[:-1]]])
        logits = torch.stack(model(tokens, output_router_logits=True).router_logits)
        chosen = torch.nn.functional.one_hot(logits.topk(8).indices, 16).sum((1, 2))
        losses.append(16 * (chosen / chosen[0].sum() * logits.softmax(-1).mean(1)).sum(-1).mean())
        loads += chosen.float()
    expected = torch.stack(losses).mean()
    (0.5 * expected).backward()

    _, trainer = start_trainer(small, router_aux_loss_coef=0.5, **settings)
    nothing = [PolicyTarget(torch.zeros(sample.scored_tokens)) for sample in samples]
    seen = trainer.accumulate(
        samples, PolicyLoss(nothing, Grpo(), UpdateSize(1, 1, 1))
    ).observations
    assert seen["moe/aux_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert seen["moe/max_load"] == pytest.approx((loads.amax(1) / loads.mean(1)).max().item())
    reached = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    gradients = trainer.gradients()
    assert worst_relative_error({name: gradients.pop(name) for name in reached}, reached) < 1e-4
    assert not any(gradient.any() for gradient in gradients.values())
