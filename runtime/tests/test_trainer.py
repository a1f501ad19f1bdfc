from dataclasses import replace

import pytest
import torch

from galley import InputError
from galley.algorithms.losses import PolicyLoss, PolicyTarget, UpdateSize
from galley.ops.verify.reference import (
    make_samples,
    plain_gradients,
    plain_model,
    worst_relative_error,
)
from galley.recipe.algorithms import Grpo
from galley.recipe.schema import Optimizer
from galley.trainer.backend import PARAMETER, PARTS
from galley.trainer.fsdp.vocabulary_gradients import accumulate_by_rows
from galley.trainer.schedule import learning_rate
from galley.trainer.trainer import Trainer
from support import faults
from support.memory import LargestNew
from support.models import padded_log_probs, save_model, start_trainer

MEGATRON = {"backend": "megatron", "devices": 4, "tp": 2}


def reinforce(samples):
    targets = [
        PolicyTarget(torch.full((sample.scored_tokens,), index % 3 - 0.7))
        for index, sample in enumerate(samples)
    ]
    return PolicyLoss(
        targets, Grpo(), UpdateSize(sum(s.scored_tokens for s in samples), len(samples), 60)
    )


def plain_backward(model, samples):
    loss = reinforce(samples)
    advantages = torch.cat([target.advantages for target in loss.targets])
    (-(advantages * torch.cat(padded_log_probs(model, samples))).mean()).backward()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tokens_per_microbatch": 1},
        {"tokens_per_microbatch": 90},
        {"packing": False, "tokens_per_microbatch": 200},
        {"recompute": True},
    ],
    ids=str,
)
def test_loss_and_gradient_equal_a_plain_padded_computation(checkpoint, settings):
    samples, model = make_samples(), plain_model(checkpoint)
    log_probs = padded_log_probs(model, samples, temperature=0.7)
    torch.manual_seed(1)
    targets = [
        PolicyTarget(
            torch.randn(len(row)), *(row.detach() + 0.3 * torch.randn(2, len(row))).float()
        )
        for row in log_probs
    ]
    terms, clipped = [], 0
    for row, target in zip(log_probs, targets, strict=True):
        columns = (target.advantages, target.old_log_probs, target.reference_log_probs)
        for now, advantage, old, reference in zip(
            row, *map(torch.Tensor.double, columns), strict=True
        ):
            ratio = (now - old).exp()
            if (ratio > 1.2 and advantage > 0) or (ratio < 0.8 and advantage < 0):
                ratio, clipped = (1.2 if advantage > 0 else 0.8), clipped + 1
            kl = (reference - now).exp() - (reference - now) - 1
            terms.append(-ratio * advantage + 0.1 * kl)
    expected = torch.stack(terms).mean()
    expected.backward()

    _, trainer = start_trainer(checkpoint, temperature=0.7, **settings)
    outcome = trainer.accumulate(
        samples, PolicyLoss(targets, Grpo(kl_coef=0.1), UpdateSize(len(terms), 12, 60))
    )
    assert outcome.sums["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert outcome.sums["clip_fraction"] == pytest.approx(clipped / len(terms))
    assert clipped > 20
    assert worst_relative_error(trainer.gradients(), plain_gradients(model)) < 1e-4


def test_recomputation_keeps_fewer_activations(checkpoint):
    def saved_elements(recompute):
        _, trainer = start_trainer(checkpoint, recompute=recompute)
        samples, sizes = make_samples(), []

        def note(tensor):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            trainer.accumulate(samples, reinforce(samples))
        return sum(sizes)

    assert saved_elements(True) < saved_elements(False) / 4


@pytest.mark.parametrize("layout", [{}, {"devices": 3}, MEGATRON], ids=str)
@pytest.mark.parametrize("by_name", [False, True])
def test_steps_equal_torch_adamw_with_clipping_and_an_empty_step(checkpoint, layout, by_name):
    settings = {"beta1": 0.8, "beta2": 0.9, "eps": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.05}
    if by_name:
        settings |= {"no_weight_decay": ["*embed*"], "lr_scale": {"*.mlp.*": 3.0, "*.0.mlp.*": 0.5}}
    _, trainer = start_trainer(checkpoint, settings, **layout)
    model, samples = plain_model(checkpoint), make_samples()
    groups = []
    for name, parameter in model.named_parameters():
        exempt = "embed" in name if by_name else "norm" in name
        factor = (0.5 if ".0." in name else 3.0) if by_name and "mlp" in name else 1.0
        groups.append(
            {"params": parameter, "weight_decay": 0.1 * (not exempt), "lr": 0.01 * factor}
        )
    adamw = torch.optim.AdamW(groups, betas=(0.8, 0.9), eps=1e-3)
    for has_gradient in (True, False, True):
        adamw.zero_grad(set_to_none=False)
        if has_gradient:
            plain_backward(model, samples)
            trainer.accumulate(samples, reinforce(samples))
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05).item()
        assert (norm > 0.05) == has_gradient
        adamw.step()
        assert trainer.step(0.01) == pytest.approx(norm, rel=1e-4)
    assert worst_relative_error(trainer.weights(), dict(model.named_parameters())) < 1e-5


@pytest.mark.parametrize("layout", [{}, {"devices": 2}, MEGATRON], ids=str)
def test_bfloat16_updates_of_1e_6_reach_float32_masters(checkpoint, layout):
    _, trainer = start_trainer(checkpoint, dtype="bfloat16", tokens_per_microbatch=90, **layout)
    model, samples, before = plain_model(checkpoint), make_samples(), trainer.weights()
    torch.testing.assert_close(before, dict(model.named_parameters()), rtol=0, atol=0)
    plain_backward(model, samples)
    trainer.accumulate(samples, reinforce(samples))
    assert 1e-4 < worst_relative_error(trainer.gradients(), plain_gradients(model)) < 0.1
    trainer.step(1e-6)
    for name, weight in trainer.weights().items():
        assert (weight - before[name]).abs().median() == pytest.approx(1e-6, rel=0.1)


def test_bfloat16_model_follows_its_masters(checkpoint):
    _, trainer = start_trainer(checkpoint, dtype="bfloat16")
    samples = make_samples()
    before = trainer.accumulate(samples, reinforce(samples)).outputs
    trainer.step(0.01)
    assert (torch.cat(trainer.score(samples).outputs) - torch.cat(before)).abs().max() > 0.1


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({}, [0.5, 1, 1, 1, 1, 1]),
        ({"schedule": "linear", "min_lr": 0.2}, [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ({"schedule": "cosine"}, [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_learning_rates(schedule, expected):
    optimizer = Optimizer(lr=1.0, warmup_steps=2, **schedule)
    rates = [learning_rate(optimizer, step, 6) for step in range(1, 7)]
    assert rates == pytest.approx(expected, abs=1e-6)


def test_patterns_that_cannot_apply_are_refused(checkpoint):
    with pytest.raises(InputError, match="'mlp' matches no tensor"):
        start_trainer(checkpoint, {"lr_scale": {"mlp": 2.0}})
    with pytest.raises(InputError, match="as one parameter"):
        start_trainer(checkpoint, {"lr_scale": {"*q_proj*": 2.0}}, backend="megatron")


def test_ranks_with_one_short_row_or_none_keep_in_step(checkpoint):
    samples, model = make_samples([1], [1]), plain_model(checkpoint)
    plain_backward(model, samples)
    expected = plain_gradients(model)
    for layout in ({"devices": 4, "cp": 2}, {**MEGATRON, "tp": 1, "pp": 2}):
        _, trainer = start_trainer(checkpoint, **layout)
        trainer.accumulate(samples, reinforce(samples))
        torch.testing.assert_close(trainer.gradients(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
def test_context_parallelism_with_every_response_token_on_one_shard(checkpoint, backend):
    samples, results = make_samples([100], [3, 9]), []
    for cp in (1, 2):
        _, trainer = start_trainer(checkpoint, backend=backend, devices=cp, cp=cp)
        results.append((trainer.accumulate(samples, reinforce(samples)).sums, trainer.gradients()))
    (whole_sums, whole), (divided_sums, divided) = results
    assert divided_sums == pytest.approx(whole_sums, rel=1e-5)
    assert worst_relative_error(divided, whole) < 1e-4


def test_megatron_follows_transformers_on_padding_token_and_scaled_rotary(tmp_path):
    samples = make_samples()
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    folder = save_model(tmp_path, pad_token_id=samples[-1].prompt[3], rope_parameters=rope)
    model, (_, trainer) = plain_model(folder), start_trainer(folder, **MEGATRON, cp=2)
    plain_backward(model, samples)
    trainer.accumulate(samples, reinforce(samples))
    assert worst_relative_error(trainer.gradients(), plain_gradients(model)) < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "layout", [{}, {"devices": 2}, {"backend": "megatron", "devices": 2}], ids=str
)
def test_offload_releases_the_storage_and_changes_nothing(checkpoint, layout, dtype):
    samples, results = make_samples(), []
    workers, trainer = start_trainer(checkpoint, dtype=dtype, **layout)
    reference = Trainer(workers, "reference", replace(trainer.spec, optimizer=None))
    undisturbed = Trainer(workers, "undisturbed", trainer.spec)
    expected = reference.score(samples).outputs
    for each in (trainer, undisturbed):
        each.accumulate(samples, reinforce(samples))

    # Counted by walking the heap, not by asking the backend what it holds.
    size = sum(weight.numel() for weight in trainer.weights().values())
    weight_bytes, copies = trainer.dtype.itemsize, workers.size if "backend" in layout else 1
    for owner, part, least in (
        (reference, "weights", weight_bytes * copies),
        (trainer, "optimizer", 8),
        (trainer, "gradients", 4 * copies),
        (trainer, "weights", weight_bytes * copies),
    ):
        held = sum(workers.call("counting", faults.tensor_bytes))
        owner.offload(part)
        assert held - sum(workers.call("counting", faults.tensor_bytes)) >= least * size, part

    for each in (trainer, undisturbed):
        each.step(0.01)
        each.offload(*PARTS * (each is trainer))
        results.append(each.score(samples).outputs)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    torch.testing.assert_close(reference.score(samples).outputs, expected, rtol=0, atol=0)


def test_offload_optimizer_keeps_its_state_off_the_device_between_updates(checkpoint):
    held = []
    for offload in (False, True):
        workers, trainer = start_trainer(checkpoint, backend="megatron", offload_optimizer=offload)
        trainer.step(0.01)
        held += workers.call("counting", faults.tensor_bytes)
    assert held[0] - held[1] >= 8 * sum(weight.numel() for weight in trainer.weights().values())


def test_weights_are_sent_while_one_ranks_masters_are_offloaded(checkpoint):
    workers, trainer = start_trainer(checkpoint, dtype="bfloat16")
    expected = {name: weight.bfloat16() for name, weight in trainer.weights().items()}
    trainer.offload("optimizer")

    def parameters(worker):
        return {
            name: worker.objects["policy"].blocks(PARAMETER, name)[0].values for name in expected
        }

    torch.testing.assert_close(workers.call("sending", parameters)[0], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("tied", "dtype"), [(False, "float32"), (True, "float32"), (True, "bfloat16")]
)
def test_one_rank_makes_no_temporary_gradient_of_the_embedding_or_head(tied, dtype, tmp_path):
    vocabulary, hidden = 2048, 512
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "num_hidden_layers": 1}
    _, trainer = start_trainer(save_model(tmp_path, tie_word_embeddings=tied, **sizes), dtype=dtype)
    samples = make_samples()[:1]
    trainer.accumulate(samples, reinforce(samples))  # the sums exist from here on
    with LargestNew() as watch:
        trainer.accumulate(samples, reinforce(samples))
    assert 0 < watch.elements < vocabulary * hidden


def test_an_embedding_that_scales_its_rows_keeps_that_scale_in_its_gradient():
    class Scaled(torch.nn.Embedding):
        def forward(self, tokens):
            return 8 * super().forward(tokens)

    embedding = Scaled(3, 1)
    accumulate_by_rows(embedding, embedding.weight)
    embedding(torch.tensor([[0, 2, 2]])).sum().backward()
    assert embedding.weight.grad.flatten().tolist() == [8, 0, 16]
