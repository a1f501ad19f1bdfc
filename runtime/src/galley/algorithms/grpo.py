"""GRPO: each answer is compared with the other answers to its prompt."""

from torch import Tensor

from galley.algorithms.advantages import group_advantages
from galley.algorithms.base import POLICY, Job, Metrics, Report
from galley.algorithms.mismatch import sampler_mismatch
from galley.algorithms.policy_loss import PolicyLoss, PolicyTarget
from galley.algorithms.rollouts import Rollout, Rollouts
from galley.algorithms.updates import mean_of_updates, minibatches
from galley.seeds import derive_seed


class Grpo:
    def __init__(self, job: Job) -> None:
        self._settings, self._seed = job.recipe.algorithm, job.recipe.run.seed
        self._policy = job.start_trainer(POLICY)
        self._reference = (
            job.start_trainer("reference", frozen=True)
            if self._settings.kl_coef and job.learns
            else None
        )
        self._rollouts = Rollouts(job, self._policy)

    def step(self, step: int, lr: float) -> Report:
        rollout = self._rollouts.collect(step)
        return rollout.report(self.update(rollout, step, lr))

    def validate(self, step: int) -> Report:
        return self._rollouts.validate(step)

    def update(self, rollout: Rollout, step: int, lr: float) -> Metrics:
        settings, policy, samples = self._settings, self._policy, rollout.trajectories
        advantages = group_advantages(
            rollout.rewards,
            leave_one_out=settings.baseline == "leave_one_out",
            normalize=settings.normalize == "group",
        )
        # A group without advantage adds nothing to the gradient, unless the loss has other terms.
        useful = advantages.any(1) | bool(settings.kl_coef or policy.spec.router_aux_loss_coef)
        kept = [i for i in range(len(samples)) if useful[i // rollout.group_size]]
        measured = kept or list(range(len(samples)))
        measured_samples = [samples[i] for i in measured]

        # One update on the sampled policy is its own "old" policy, and needs no pass for it.
        on_policy = settings.epochs * settings.minibatches == 1
        before = None if on_policy and kept else policy.score(measured_samples)
        old: dict[int, Tensor] = dict(zip(measured, before.outputs, strict=True)) if before else {}
        reference = self._reference.score(samples).outputs if self._reference else None
        targets = {
            i: PolicyTarget(
                advantages.flatten()[i].expand(samples[i].scored_tokens),
                old.get(i),
                reference[i] if reference else None,
            )
            for i in kept
        }

        updates = []
        seed = derive_seed(self._seed, "minibatches", step)
        for part in minibatches(
            *advantages.shape, epochs=settings.epochs, parts=settings.minibatches, seed=seed
        ):
            tokens = sum(samples[i].scored_tokens for i in part)
            trained = [i for i in part if i in targets]
            loss = PolicyLoss(settings, [targets[i] for i in trained], tokens)
            outcome = policy.accumulate([samples[i] for i in trained], loss)
            before = before or outcome
            updates.append({"loss": 0.0, **outcome.sums, "grad_norm": policy.step(lr)})

        assert before is not None
        return {
            **mean_of_updates(updates),
            **sampler_mismatch(measured_samples, before.outputs, policy.dtype),
            **before.observations,
            "train/skipped_groups": 1 - len(kept) / len(samples),
        }
