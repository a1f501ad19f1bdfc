"""Checks that a family computes what transformers computes."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import ClassVar
from unittest import SkipTest

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from galley.algorithms.losses import PolicyLoss, PolicyTarget, UpdateSize
from galley.api import train
from galley.cluster.group import WorkerGroup
from galley.cluster.in_process import InProcessPool
from galley.model.source import SourceModel
from galley.model.trim import trim_model
from galley.ops.verify.reference import (
    make_samples,
    make_tree_samples,
    plain_gradients,
    plain_model,
    plain_scores,
    relative_errors,
)
from galley.packing.batch import Sample
from galley.platform import detect_platform
from galley.recipe import load_recipe, schema
from galley.recipe.algorithms import Grpo
from galley.run.folder import RunFolder
from galley.sampler.base import SamplingParams
from galley.sampler.builtin.sampler import BuiltinSampler
from galley.session import Session
from galley.trainer.spec import TrainerSpec
from galley.trainer.trainer import Trainer

GRADIENT_TOLERANCE = 1e-4
LOG_PROB_TOLERANCE = 2e-4
TEMPERATURE = 0.7
# Around the chunk size of linear attention, and shorter than a convolution.
PROMPT_LENGTHS = (1, 3, 63, 64, 65)


class Conformance:
    """Subclass as `Test...` in a pytest file, and name a recipe that has `model.trim`."""

    recipe: ClassVar[str]
    agent_recipe: ClassVar[str | None] = None
    """Names the family's `tiny-agent`, if it has one."""

    def test_log_probs_and_gradient_equal_transformers(self, tmp_path: Path) -> None:
        folder, samples = self._model(tmp_path), make_samples(PROMPT_LENGTHS, (1, 2, 4, 70))
        samples += make_tree_samples()
        model = plain_model(folder)
        expected = plain_scores(model, samples, TEMPERATURE).outputs
        advantages = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
        torch.autograd.backward(-(advantages * expected).mean())
        targets = map(PolicyTarget, advantages.split([s.scored_tokens for s in samples]))
        loss = PolicyLoss(list(targets), Grpo(), UpdateSize(len(expected), len(samples), 70))
        for settings in (
            schema.Trainer(dtype="float32"),
            schema.Trainer(dtype="float32", tokens_per_microbatch=100, recompute=True),
            schema.Trainer(dtype="float32", tokens_per_microbatch=700, packing=False),
        ):
            _, trainer = _start(folder, settings)
            _assert_close(torch.cat(trainer.accumulate(samples, loss).outputs), expected)
            errors = relative_errors(trainer.gradients(), plain_gradients(model))
            wrong = {name: error for name, error in errors.items() if error > GRADIENT_TOLERANCE}
            assert not wrong, f"with {settings}: {wrong}"

    def test_packed_samples_do_not_see_each_other(self, tmp_path: Path) -> None:
        _, trainer = _start(self._model(tmp_path), schema.Trainer(dtype="float32"))
        samples = make_samples((1, 2, 3, 30), (1, 2, 3, 4))
        before = trainer.score(samples).outputs
        for parity in (0, 1):
            changed = [_other_response(s) if i % 2 == parity else s for i, s in enumerate(samples)]
            after = trainer.score(changed).outputs
            _assert_close(torch.cat(after[1 - parity :: 2]), torch.cat(before[1 - parity :: 2]))
            assert not torch.allclose(torch.cat(after[parity::2]), torch.cat(before[parity::2]))

    def test_sampler_agrees_with_trainer(self, tmp_path: Path) -> None:
        workers, trainer = _start(self._model(tmp_path), schema.Trainer(dtype="float32"))
        prompts = [sample.prompt for sample in make_samples(PROMPT_LENGTHS, [1])]
        # Many stop tokens and a small cache, so that samples leave and join at every step.
        sampling = SamplingParams(12, frozenset(range(0, 272, 7)), TEMPERATURE, top_p=0.95)
        with closing(BuiltinSampler(workers, trainer, 2**-11)) as sampler:
            sampler.load_weights(0)
            trajectories = sampler.generate(prompts, sampling, samples=4)
        sampled = np.concatenate([trajectory.log_probs for trajectory in trajectories])
        _assert_close(torch.cat(trainer.score(trajectories).outputs), torch.from_numpy(sampled))

    def test_weights_survive_a_round_trip(self, tmp_path: Path) -> None:
        folder = self._model(tmp_path)
        _, trainer = _start(folder, schema.Trainer())
        expected = dict(plain_model(folder).named_parameters())
        torch.testing.assert_close(trainer.weights(), expected, rtol=0, atol=0)
        trainer.export(tmp_path, None)
        torch.testing.assert_close(_stored(tmp_path), _stored(folder), rtol=0, atol=0)

    def test_a_resumed_run_ends_as_an_unbroken_one(self, tmp_path: Path) -> None:
        (tmp_path / "length.py").write_text(
            "def score(response, row): return sum(response.encode())"
        )

        def run(name: str, steps: int) -> dict[str, Tensor]:
            overrides = {
                "run.dir": tmp_path / name,
                "run.steps": steps,
                "reward.function": tmp_path / "length.py:score",
                "rollout.prompts_per_step": 2,
                "rollout.max_new_tokens": 3,
                "data.validation": "null",
                "optimizer.schedule": "constant",
            }
            recipe = load_recipe(self.recipe, [f"{k}={v}" for k, v in overrides.items()])
            return _stored(train(recipe).model_dir)

        halfway, unbroken = run("resumed", 2), run("unbroken", 4)
        torch.testing.assert_close(run("resumed", 4), unbroken, rtol=0, atol=0)
        assert any(not torch.equal(halfway[name], unbroken[name]) for name in halfway)

    def test_an_episode_with_a_tool_call_equals_transformers(self, tmp_path: Path) -> None:
        if self.agent_recipe is None:
            raise SkipTest("the family names no agent_recipe")
        overrides = [f"run.dir={tmp_path}", "agent.workers=8", "data.validation=null"]
        with Session(load_recipe(self.agent_recipe, overrides)) as session:
            # Random weights draw the call about once in 300 episodes.
            episodes = (episode for _ in range(40) for episode in session.sample().episodes)
            episode = next((episode for episode in episodes if episode.tool_calls), None)
            assert episode, "the model never called a tool"
            trained = torch.cat(session.score(episode.samples))
        assert episode.tool_errors == 0
        assert [m["role"] for m in episode.messages[-3:]] == ["assistant", "tool", "assistant"]
        model = plain_model(RunFolder(tmp_path).base_model)
        expected = plain_scores(model, episode.samples).outputs
        sampled = np.concatenate([sample.log_probs[sample.loss_mask] for sample in episode.samples])
        _assert_close(torch.from_numpy(sampled), expected)
        _assert_close(trained, expected)

    def _model(self, tmp_path: Path) -> Path:
        model = load_recipe(self.recipe).model
        assert model.trim, f"{self.recipe} needs model.trim, to be small enough for these tests"
        trim_model(model.path, model.trim, tmp_path / "model", revealing=True)
        return tmp_path / "model"


def _start(folder: Path, settings: schema.Trainer) -> tuple[WorkerGroup, Trainer]:
    workers = WorkerGroup(InProcessPool(detect_platform()))
    spec = TrainerSpec(SourceModel.open(str(folder)), settings, schema.Optimizer(), TEMPERATURE)
    return workers, Trainer(workers, "policy", spec)


def _other_response(sample: Sample) -> Sample:
    return replace(sample, response=(sample.response + 1) % 256)


def _assert_close(actual: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(actual, expected.float(), rtol=0, atol=LOG_PROB_TOLERANCE)


def _stored(folder: Path) -> dict[str, Tensor]:
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
