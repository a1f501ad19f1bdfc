"""The limits on host waits, and the counters that `bench --workloads counts` reads."""

from dataclasses import replace

import pytest
import torch

from benchmarks.counting import added, counted, recipe_of, workers_of
from galley.algorithms.losses import ValueLoss, ValueTarget
from galley.family.tensors import count_parameters
from galley.model.critic import CriticModel
from galley.packing.mixer import PackedMixer
from galley.platform.transfers import download, upload
from galley.trainer.function_loss import FunctionLoss
from galley.trainer.trainer import Trainer
from strict_device.tally import take_tally

full = pytest.mark.full
TWO_RANKS, MEGATRON = "cluster.devices_per_node=2", "trainer.backend=megatron"


def waits_of(name, layers, keys, workers):
    """Returns the waits of a call of one micro-batch, by their lines."""
    with counted(recipe_of(name, layers, keys.split()), workers) as model:
        model.accumulate(1)
        return model.accumulate(1).waits


@pytest.fixture
def one_rank():
    with workers_of(recipe_of("qwen3/tiny", 2)) as workers:
        yield workers


@pytest.mark.parametrize(
    "layout",
    [
        "",
        MEGATRON,
        pytest.param(TWO_RANKS, marks=full),
        pytest.param(f"{TWO_RANKS} trainer.cp=2 trainer.recompute=true", marks=full),
        pytest.param(f"{TWO_RANKS} {MEGATRON} trainer.tp=2", marks=full),
        pytest.param(f"{TWO_RANKS} {MEGATRON} trainer.pp=2", marks=full),
        pytest.param(f"{TWO_RANKS} {MEGATRON} trainer.cp=2 trainer.recompute=true", marks=full),
    ],
)
def test_a_microbatch_waits_at_most_twice_at_any_depth_without_ep(layout):
    keys = f"{layout} algorithm.kl_coef=0.1 rollout.top_p=0.9"
    with workers_of(recipe_of("qwen3/tiny", 2, keys.split())) as workers:
        for name in ("qwen3/tiny", "qwen3_moe/tiny"):
            shallow, deep = (waits_of(name, layers, keys, workers) for layers in (2, 4))
            assert 1 <= shallow.total() <= 2, shallow
            assert deep == shallow


def test_a_moe_layer_waits_at_most_once_under_ep():
    keys = f"{TWO_RANKS} {MEGATRON} trainer.ep=2 trainer.recompute=true"
    with workers_of(recipe_of("qwen3_moe/tiny", 2, keys.split())) as workers:
        for layers in (2, 4):
            waits = waits_of("qwen3_moe/tiny", layers, keys, workers)
            assert waits.total() <= 1 + layers, waits


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen3/tiny", "algorithm.ratio=sequence algorithm.epochs=2"),
        ("qwen3/tiny", "algorithm.loss_normalization=sequence"),
        (
            "qwen3/tiny",
            "algorithm.correction=dppo algorithm.entropy_coef=0.1 trainer.packing=false",
        ),
        ("qwen3/tiny-dpo", "algorithm.loss=ipo"),
        ("qwen3/tiny-sft", "lora.rank=4"),
        ("qwen3_moe/tiny", "trainer.routing_replay=true model.router_aux_loss_coef=0.01"),
    ],
)
def test_a_call_of_several_microbatches_waits_once_under_any_loss(name, keys, one_rank):
    with counted(recipe_of(name, 2, keys.split()), one_rank) as model:
        model.accumulate(1)
        waits = model.accumulate(3).waits
    assert waits.total() == 1, waits


def test_scoring_a_critic_and_a_users_loss_wait_once(one_rank):
    with counted(recipe_of("qwen3/tiny", 2), one_rank) as model:
        policy, samples = model.trainer, model.samples(2)
        source = CriticModel(policy.spec.source.folder)
        critic = Trainer(one_rank, "critic", replace(policy.spec, source=source))
        rows = [torch.ones(sample.scored_tokens) for sample in samples]
        of_values = ValueLoss([ValueTarget(row, row) for row in rows], 0.2, 1)
        of_user = FunctionLoss(rows, lambda log_probs, weights: -(log_probs * weights).sum())
        model.accumulate(1)
        for call in (
            lambda: policy.score(samples),
            lambda: policy.accumulate(samples, of_user),
            lambda: critic.accumulate(samples, of_values),
        ):
            waits = model.count(call).waits
            assert waits.total() == 1, waits


def test_gated_deltanet_adds_no_wait(one_rank):
    waits = waits_of("qwen3_8/tiny", 4, "", one_rank)
    assert waits.total() == 1, waits


@pytest.mark.parametrize(
    ("name", "layers", "keys"),
    [
        ("qwen3/tiny", 2, "rollout.top_k=20 rollout.top_p=0.9"),
        ("qwen3_moe/tiny", 2, ""),
        ("qwen3_8/tiny", 4, ""),
    ],
)
def test_a_decoded_token_waits_at_most_once(name, layers, keys, one_rank):
    with counted(recipe_of(name, layers, keys.split()), one_rank) as model:
        waits = model.decoded_token().waits
    assert 0 < waits.total() <= 1, waits


def test_the_count_finds_a_wait_that_is_planted_in_each_layer(one_rank, monkeypatch):
    attend = PackedMixer.attend

    def attend_and_wait(mixer, layer, query, *rest):
        query.sum().item()
        return attend(mixer, layer, query, *rest)

    monkeypatch.setattr(PackedMixer, "attend", attend_and_wait)
    with counted(recipe_of("qwen3/tiny", 4), one_rank) as model:
        model.accumulate(1)
        microbatch = added(model.accumulate(3), model.accumulate(1), 2)
    assert list(microbatch.waits.values()) == [4]


def test_a_kernel_is_one_launch_and_a_view_or_the_hosts_own_work_is_none(platform, device):
    rows, weight = (torch.ones(size, device=device, requires_grad=True) for size in ((2, 8), 8))
    grad = torch.ones_like(rows)
    take_tally()
    torch.ones(3).add_(1)
    torch.empty_like(rows).view(-1)[2:].unsqueeze(0).zero_()
    torch.autograd.grad(platform.rms_norm(rows, weight, 1e-6), (rows, weight), grad)
    launches = {name.removeprefix("npu_"): n for name, n in take_tally().launches.items()}
    launches.pop("zeros", None)  # autograd fills the gradient of npu_rms_norm's second output
    assert launches == {"zero_": 1, "rms_norm": 1, "rms_norm backward": 1}


@pytest.mark.gpu
def test_a_replay_is_one_launch_that_holds_the_graphs(platform, device):
    rows = torch.ones(3, device=device)
    take_tally()
    replay = platform.record(lambda: rows.exp().exp())
    for _ in range(3):
        replay()
    tally = take_tally()
    assert (tally.launches, tally.replayed) == ({"graph": 3}, {"exp": 6})


@full
def test_megatrons_update_reduces_each_float32_gradient_once():
    recipe = recipe_of("qwen3/tiny", 2, [TWO_RANKS, MEGATRON])
    with workers_of(recipe) as workers, counted(recipe, workers) as model:
        sizes = model.accumulate(3).collective_bytes + model.step().collective_bytes
        parameters = count_parameters(model.trainer.spec.source.tensors)
    # Its buffers are padded a little.
    assert sizes["reduce-scatter"] == pytest.approx(4 * parameters, rel=0.02)


def test_transfers_keep_values_shapes_and_dtypes_and_wait_once_for_a_dtype(device, waits):
    tensors = [torch.rand(2, 3).T, torch.arange(3), torch.tensor(0.5), torch.empty(0, 2)]
    uploaded = [upload(tensor, device) for tensor in tensors]
    assert ({tensor.device for tensor in uploaded}, waits()) == ({device}, [])
    torch.testing.assert_close(download([*uploaded, tensors[0]]), [*tensors, tensors[0]])
    assert waits() == ["download"] * 2
