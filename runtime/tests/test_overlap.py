"""Holds how often and when the ranks reduce gradients and gather parameters."""

from contextlib import closing, contextmanager
from functools import partial

import pytest
import torch

import galley
from galley.algorithms.losses import LikelihoodLoss
from galley.cluster.worker_process import worker_variables
from galley.model.source import SourceModel
from galley.ops.verify.cases import revealing_adapter
from galley.ops.verify.reference import (
    make_samples,
    plain_gradients,
    plain_model,
    worst_relative_error,
)
from galley.plan.fit import USABLE_SHARE, Device, Fit
from galley.plan.placement import Placement
from galley.plan.summary import as_text, summarise
from galley.plan.unsharded import Unsharded
from galley.platform import PLATFORMS
from galley.platform.base import LOOPBACK
from galley.run.available_hardware import device_named, fit_of
from galley.run.inputs import open_source
from galley.trainer import workers as launching
from galley.trainer.backend import PARTS, Backend
from galley.trainer.spec import TrainerSpec
from galley.trainer.trainer import Trainer
from support import collectives
from support.adapters import layout_keys
from support.models import padded_log_probs, save_model
from support.runs import SMALL
from support.sessions import open_session, trainers_of

LAYERS, LR, SAMPLES = 4, 0.01, make_samples()
KEYS = [
    "trainer.tokens_per_microbatch=40",
    "optimizer={eps: 0.001, weight_decay: 0, max_grad_norm: 0.05}",
]


def full(*case):
    return pytest.param(*case, marks=pytest.mark.full)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return SourceModel.open(str(save_model(folder, num_hidden_layers=LAYERS)))


def recipe_of(layout, family="qwen3"):
    return galley.load_recipe(f"{family}/tiny", [*KEYS, *layout_keys(layout)])


@contextmanager
def watched(recipe, source, **spec):
    """Yields the ranks, and a trainer whose collectives they record."""
    workers = launching.start_workers(Placement.of(recipe), recipe.trainer, source)
    with closing(workers):
        if recipe.trainer.backend == "fsdp":
            workers.call("watching", collectives.watch_fsdp)
        else:
            workers.call("delaying", partial(collectives.delay_megatron, recipe.trainer))
        trainer = Trainer(
            workers, "policy", TrainerSpec(source, recipe.trainer, recipe.optimizer, **spec)
        )
        workers.call("watching", collectives.watch_layers)
        yield workers, trainer


def events_of(workers):
    return workers.call("reading", collectives.take_events)


def accumulate(trainer, samples=SAMPLES):
    trainer.accumulate(samples, LikelihoodLoss([None] * len(samples), 100))


def check_updates(trainer, source):
    """Compares two updates with torch's. Each has three calls, of which one leaves a rank idle."""
    model, settings = plain_model(source.folder), trainer.spec.optimizer
    betas = settings.beta1, settings.beta2
    adamw = torch.optim.AdamW(model.parameters(), LR, betas, eps=1e-3, weight_decay=0)
    for _ in range(2):
        expected = torch.cat(padded_log_probs(model, SAMPLES))
        (-expected.sum() / 100).backward()
        for part in (SAMPLES[:3], SAMPLES[3:4], SAMPLES[4:]):
            accumulate(trainer, part)
            scored = torch.cat(trainer.score(SAMPLES).outputs)
            torch.testing.assert_close(scored, expected.float(), rtol=0, atol=2e-4)
            trainer.offload(*PARTS)
        assert worst_relative_error(trainer.gradients(), plain_gradients(model)) < 1e-4
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05).item()
        assert trainer.step(LR) == pytest.approx(norm, rel=1e-4)
        adamw.step()
        adamw.zero_grad()
    assert worst_relative_error(trainer.weights(), dict(model.named_parameters())) < 1e-5


@pytest.mark.parametrize(
    ("unsharded", "layout"),
    [
        slow(Unsharded(True, True), "fsdp 2"),
        slow(Unsharded(), "fsdp 2"),
        full(Unsharded(gradients=True), "fsdp 3"),
        full(Unsharded(parameters=True), "fsdp 4 cp=2"),
    ],
    ids=str,
)
def test_fsdp_communicates_once_for_what_it_keeps_whole(dense, unsharded, layout):
    with watched(recipe_of(layout), dense, unsharded=unsharded) as (workers, trainer):
        accumulate(trainer)
        for events in events_of(workers):
            microbatches = events.count("forward 0")
            assert microbatches > 1
            reductions = 1 if unsharded.gradients else microbatches
            assert events.count("reduce") == reductions * (LAYERS + 1)
            gathers = LAYERS + 1 if unsharded.parameters else microbatches * (2 * LAYERS + 1)
            assert events.count("gather") == gathers
            # The second layer is asked for before the first computes.
            assert events[:4] == ["gather", "gather", "gather", "forward 0"]
            last_pass = events[len(events) - events[::-1].index(f"forward {LAYERS - 1}") :]
            assert last_pass[: last_pass.index("backward 0")].count("reduce") == LAYERS - 1
            if not unsharded.parameters:
                assert last_pass[:3] == ["gather", "gather", f"backward {LAYERS - 1}"]
        trainer._ranks.call(Backend.step, None)  # this only clears the gradient
        check_updates(trainer, dense)


@pytest.mark.parametrize("keys", [slow(""), full("recompute=true")])
def test_fsdp_sums_whole_bfloat16_gradients_in_float32(dense, keys):
    gradients = []
    for unsharded in (Unsharded(), Unsharded(True, True)):
        recipe = recipe_of(f"fsdp 2 dtype=bfloat16 {keys}")
        with watched(recipe, dense, unsharded=unsharded) as (_, trainer):
            accumulate(trainer)
            gradients.append(trainer.gradients())
    assert worst_relative_error(*gradients) < 1e-6


@pytest.mark.parametrize(
    "layout",
    [
        slow("megatron 2"),
        full("megatron 4 tp=2"),
        full("megatron 4 pp=2"),
        full("megatron 4 pp=2 vpp=2 recompute=true"),
        full("megatron 4 cp=2 recompute=true offload_optimizer=true"),
    ],
)
def test_megatron_updates_as_torch_does_with_delayed_collectives(dense, layout):
    with watched(recipe_of(layout), dense) as (_, trainer):
        check_updates(trainer, dense)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        slow("qwen3_moe", "megatron 2"),
        full("qwen3_moe", "megatron 4 tp=2 ep=2 dtype=bfloat16"),
        full("qwen3_moe", "megatron 4 tp=2 etp=2 lora.rank=4"),
        full("qwen3_8", "megatron 2 recompute=true lora.rank=4"),
    ],
)
def test_megatron_overlaps_one_reduction_and_one_gather_an_update(family, layout, tmp_path):
    recipe = recipe_of(layout, family)
    source = open_source(recipe, tmp_path / "model", revealing=True)
    adapter = revealing_adapter(recipe, source, tmp_path / "adapter")
    with watched(recipe, source, adapter=adapter) as (workers, trainer):
        buckets = workers.call("counting", collectives.count_buckets)
        for has_update_before in (False, True):
            accumulate(trainer)
            assert trainer.step(LR) > 0
            for count, events in zip(buckets, events_of(workers), strict=True):
                assert events.count("forward 0") > 1
                assert events.count("reduce") == events.count("gather") == count > 2
                assert events.index("reduce") < len(events) - 1 - events[::-1].index("backward 0")
                assert events[-2 * count :] == ["wait for reduce"] * count + ["gather"] * count
                if has_update_before:
                    assert 0 < events[: events.index("forward 0")].count("wait for gather") < count


@pytest.mark.parametrize(
    "layout", [slow("megatron 2"), full("megatron 4 pp=2 dtype=bfloat16 lora.rank=4")]
)
def test_every_reader_waits_for_megatrons_gathers(layout, tmp_path):
    """A reader that did not wait would see NaN."""
    recipe = recipe_of(layout)
    source = SourceModel.open(str(save_model(tmp_path / "model", tie_word_embeddings=False)))
    adapter = revealing_adapter(recipe, source, tmp_path / "adapter")

    def scores_are_finite(**keys):
        return torch.cat(trainer.score(SAMPLES[:2], **keys).outputs).isfinite().all()

    def offloads():
        trainer.offload(*PARTS)  # a gather that went on would write into freed memory
        has_waited = all("wait for gather" in events for events in events_of(workers))
        return has_waited and scores_are_finite()

    def saves_and_loads():
        trainer.save(tmp_path / "saved", background=False)
        trainer.load(tmp_path / "saved")
        return scores_are_finite()

    with watched(recipe, source, adapter=adapter) as (workers, trainer):
        readers = {
            "scoring": scores_are_finite,
            "a sync": lambda: all(workers.call("reading", collectives.parameters_are_finite)),
            "an export": lambda: all(w.isfinite().all() for w in trainer.weights().values()),
            "offloading": offloads,
            "a checkpoint": saves_and_loads,
            "an empty update": lambda: trainer.step(LR) == 0 and scores_are_finite(),
        }
        if adapter:
            readers["the reference"] = lambda: (
                scores_are_finite(as_started=True) and scores_are_finite()
            )
        for name, reads in readers.items():
            accumulate(trainer, SAMPLES[:2])
            trainer.step(LR)
            assert all(events[-1] == "gather" for events in events_of(workers))
            assert reads(), name


@pytest.mark.parametrize("platform", ["cuda", "ascend"])
@pytest.mark.parametrize(
    ("layout", "expected"), [("megatron 2 tp=2", "1"), ("megatron 2", None), ("fsdp 2", None)]
)
def test_only_tensor_parallel_ranks_get_one_queue(dense, platform, layout, expected, monkeypatch):
    monkeypatch.delenv(name := "CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    recipe = recipe_of(layout).with_keys("rollout", placement="split", devices=1)
    placement = Placement.of(recipe.with_keys("cluster", devices_per_node=3))
    launch = launching._launch(PLATFORMS[platform], placement, [(recipe.trainer, dense)])
    values = [worker_variables(launch.platform, spec, LOOPBACK).get(name) for spec in launch.specs]
    assert values == [expected, expected, None]


def test_the_plan_keeps_more_whole_on_a_larger_device_and_never_breaks_a_fit():
    recipe = galley.load_recipe("grpo-qwen3-8b-2n8d-fsdp-rlvr", ["trainer.offload_params=false"])
    frugal = fit_of(recipe.with_keys("trainer", keep_unsharded=False), device_named("b200"))
    assert frugal.unsharded == Unsharded()
    least, choices = sum(frugal.phases["backward"].values()), {}
    for gib in range(int(least / USABLE_SHARE / 2**30) + 1, 200, 8):
        fit = Fit(recipe, frugal.family, frugal.config, Device("any", gib * 2**30))
        assert sum(fit.phases["backward"].values()) <= USABLE_SHARE * fit.device.memory_bytes
        choices[tuple(fit.unsharded.names)] = fit
    assert list(choices) == [(), ("parameters",), ("gradients",), ("gradients", "parameters")]
    model, ranks = fit.dimensions.parameters, Placement.of(recipe).trainer_devices
    updates = recipe.algorithm.needs.updates
    assert fit.traffic["gradient reduction"] == updates * 4 * model * (ranks - 1)
    assert fit.phases["backward"]["unsharded"] == pytest.approx(
        (4 - 4 / ranks + 2) * model, rel=0.1
    )
    assert "keeps whole gradients and parameters" in as_text(summarise(fit))


@pytest.mark.full
@pytest.mark.parametrize("keeps", [True, False])
def test_a_run_keeps_what_its_plan_chose(keeps, tmp_path):
    keys = [*SMALL, *KEYS, *layout_keys(f"fsdp 2 keep_unsharded={keeps}"), "algorithm.kl_coef=0.1"]
    with open_session(galley.load_recipe("qwen3/tiny", keys), tmp_path / "base") as session:
        chosen = [trainer.spec.unsharded for trainer in trainers_of(session).values()]
    assert chosen == [Unsharded(keeps, keeps)] * 2
