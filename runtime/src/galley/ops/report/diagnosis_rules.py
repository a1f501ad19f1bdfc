"""The rule of each diagnosis: when it holds, and what it advises. docs/diagnoses.md lists them."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

Step = Mapping[str, Any]

WINDOW_STEPS, MIN_STEPS = 5, 3
"""A rule judges the last few steps together, since one batch may be unlucky."""
MOST = 0.5
FLAT_GROUPS = 0.9
"""Above this share, a step of the default eight prompts has less than one group to learn from."""
COLLAPSED = 0.25
SOLVED = 0.9
"""At this accuracy the reward has little room to rise, so standing still is no sign of harm."""
FAILED_ANSWERS = 0.1
"""One bad row among a window's prompts stays below this share."""
CORRECTED_TOKENS = 0.1
MIN_WAIT_SECONDS = 1.0
"""A shorter wait may be only the cost of passing messages between processes."""


class Finding(NamedTuple):
    title: str
    evidence: str
    advice: str
    metric: str


class Rule(ABC):
    """Keeps the figures of the last few steps that have them, and looks for one fault there."""

    min_steps = MIN_STEPS

    def __init__(self, recipe: Mapping[str, Any]) -> None:
        self._recipe, self._holds = recipe, False
        self._window: deque[dict[str, float]] = deque(maxlen=WINDOW_STEPS)

    def add(self, step: Step) -> bool:
        """Takes a step. Returns False if it says nothing about this fault."""
        if (figures := self._read(step)) is not None:
            self._window.append({"step": step["step"], **figures})
        return figures is not None

    def check(self) -> Finding | None:
        finding = self._judge() if len(self._window) >= self.min_steps else None
        self._holds = finding is not None
        return finding

    @property
    def first_step(self) -> int:
        """The first of the steps that show the fault."""
        return int(self._window[0]["step"])

    @abstractmethod
    def _read(self, step: Step) -> dict[str, float] | None:
        """Returns the figures that the rule needs, or None if the step lacks them."""

    @abstractmethod
    def _judge(self) -> Finding | None:
        """Returns the fault if the window shows it."""

    @property
    def _steps(self) -> str:
        first, last = self.first_step, self._window[-1]["step"]
        return f"step {last}" if first == last else f"steps {first} to {last}"

    def _values(self, name: str) -> list[float]:
        return [figures[name] for figures in self._window]

    def _mean(self, name: str) -> float:
        return sum(self._values(name)) / len(self._window)

    def _is_above(self, name: str, limit: float) -> bool:
        """Judges a mean. A fault does not begin at a step that has already got over it."""
        return self._mean(name) > limit and (self._holds or self._window[-1][name] > limit)

    def _setting(self, key: str, default: Any = None) -> Any:
        value: Any = self._recipe
        for name in key.split("."):
            value = value.get(name) if isinstance(value, Mapping) else None
        return default if value is None else value

    @property
    def _reward_key(self) -> str:
        """The key of the code that scores the answers, which may be an agent's."""
        keys = ("agent.function", "reward.function", "agent.environment")
        return next(filter(self._setting, keys), "reward.function")

    def _now(self, key: str) -> str:
        """Returns a key, with its value if the recipe gives one."""
        value = self._setting(key)
        return key if value is None else f"{key} (now {value})"


class CutOff(Rule):
    def _read(self, step: Step) -> dict[str, float] | None:
        # A budget of one token makes the task a choice, whose answers are not meant to stop.
        if not _has(step, "train/truncated") or self._setting("rollout.max_new_tokens") == 1:
            return None
        return _figures(step, "truncated", "unfinished", "turns")

    def _judge(self) -> Finding | None:
        cut_off, unfinished = self._mean("truncated"), self._mean("unfinished")
        if self._is_above("truncated", MOST):
            evidence = f"{cut_off:.0%} of the answers in {self._steps} were cut off by a limit."
            if unfinished:
                evidence += f" {unfinished:.0%} were unfinished, and got the lowest reward."
            return Finding("Most answers are cut off", evidence, self._advice(), "train/truncated")
        if cut_off <= MOST and self._is_above("unfinished", MOST):
            return Finding(
                "Most answers are unfinished",
                f"{unfinished:.0%} of the answers in {self._steps} were unfinished, and got the "
                f"lowest reward. Only {cut_off:.0%} were cut off by a limit.",
                "If they stop before their thinking ends, turn thinking off in "
                "data.chat_template_kwargs, or take the string that ends them out of rollout.stop.",
                "train/unfinished",
            )
        return None

    def _advice(self) -> str:
        budget = self._now("rollout.max_new_tokens")
        if self._mean("turns"):
            return (
                f"Raise the limit that the samples give as their stop reason: {budget} for "
                f"'length', {self._now('agent.max_turns')}, {self._now('agent.max_tokens')} or "
                f"{self._now('agent.timeout_seconds')}."
            )
        if self._setting("reward.require_stop") or self._setting("algorithm.teacher"):
            return f"Raise {budget}."
        return f"Raise {budget}. If the answers ramble, reward.require_stop=true teaches stopping."


class NoSignal(Rule):
    def _read(self, step: Step) -> dict[str, float] | None:
        if not _has(step, "train/reward") or "train/teacher_kl" in step:  # a teacher always teaches
            return None
        if not self._compares_answers(step):
            # A critic or a batch's mean learns from a flat group, unless nothing is ever rewarded.
            lowest = _number(step, "train/lowest_reward", -math.inf)
            flat = float(step["train/reward"] <= lowest)
        elif _has(step, "train/flat_groups"):
            flat = step["train/flat_groups"]
        elif _number(step, "train/sampled_groups"):  # earlier releases logged only what follows
            flat = 1 - _number(step, "train/kept_groups") / step["train/sampled_groups"]
        else:
            flat = _number(step, "train/skipped_groups")
        solved = _number(step, "train/solved_groups", flat * _number(step, "train/accuracy"))
        self._metric = "train/flat_groups" if "train/flat_groups" in step else "train/reward"
        return {"flat": flat, "solved": solved, **_figures(step, "reward", "truncated")}

    def _compares_answers(self, step: Step) -> bool:
        baseline = self._setting("algorithm.baseline", "group_mean")
        is_relative = baseline in ("group_mean", "leave_one_out") and "critic/value" not in step
        return is_relative or self._setting("algorithm.dynamic_sampling") is not None

    def _judge(self) -> Finding | None:
        flat, solved = self._mean("flat"), self._mean("solved")
        if not self._is_above("flat", FLAT_GROUPS):
            return None
        evidence = (
            f"In {flat:.0%} of the groups in {self._steps}, no answer beat another. "
            f"{solved:.0%} of the groups were all correct, and the mean reward was "
            f"{self._mean('reward'):.3g}."
        )
        samples = self._now("rollout.samples_per_prompt")
        if solved > flat / 2:
            cause, advice = "too easy", "Give data.train harder prompts, or end the run here."
        elif self._mean("truncated") > MOST and self._setting("rollout.max_new_tokens") != 1:
            cause = "too hard"
            advice = f"Raise {self._now('rollout.max_new_tokens')}, since most answers are cut off."
        else:
            cause = "too hard"
            advice = (
                f"Check in the samples that {self._reward_key} accepts a right answer. If it does, "
                f"raise {samples}, or give data.train easier prompts."
            )
        if flat < 1 and self._setting("algorithm.dynamic_sampling") is not None:
            rounds = self._now("algorithm.dynamic_sampling.max_rounds")
            advice += f" A larger {rounds} finds more groups to train on."
        elif flat < 1 and "dynamic_sampling" in self._setting("algorithm", {}):
            advice += " algorithm.dynamic_sampling={} replaces such groups."
        title = f"Groups give no signal: the prompts are {cause}"
        return Finding(title, evidence, advice, self._metric)


class _Peak(NamedTuple):
    value: float
    progress: float
    noise: float
    steps: str


class Collapse(Rule):
    """Holds when a metric has fallen far below its peak, and the run has nothing to show for it."""

    metric: str
    subject: str
    _peak = _Peak(0.0, 0.0, 0.0, "")
    _best_progress = -math.inf
    """The best progress since the peak."""

    def _read(self, step: Step) -> dict[str, float] | None:
        self._has_teacher = "train/teacher_kl" in step
        progress = "train/teacher_kl" if self._has_teacher else "train/reward"
        if not (_has(step, self.metric) and _has(step, progress)):
            return None
        figures = {"value": step[self.metric], "progress": self._signed(step[progress])}
        return figures | _figures(step, "accuracy")

    def _signed(self, number: float) -> float:
        """Converts between a metric and progress, which a divergence makes by falling."""
        return -number if self._has_teacher else number

    @property
    def _noise(self) -> float:
        """The standard deviation of a step's progress, from differences that leave out a trend."""
        changes = [after - before for before, after in pairwise(self._values("progress"))]
        return math.hypot(*changes) / math.sqrt(2 * len(changes))

    def _judge(self) -> Finding | None:
        value, progress = self._mean("value"), self._mean("progress")
        if value >= self._peak.value:
            self._peak = _Peak(value, progress, self._noise, self._steps)
            self._best_progress = progress
        peak, best = self._peak, max(self._best_progress, progress)
        self._best_progress = best
        if value >= COLLAPSED * peak.value or self._mean("accuracy") >= SOLVED:
            return None
        noise = max(self._noise, peak.noise)
        has_risen = progress - peak.progress > noise
        has_relapsed = best - progress > max((best - peak.progress) / 2, 3 * noise)
        if has_risen and not has_relapsed:
            return None
        evidence = (
            f"{self.subject} fell from {peak.value:.4g} in {peak.steps} to {value:.3g} in "
            f"{self._steps}. The {'KL to the teacher' if self._has_teacher else 'reward'} went "
            f"from {self._signed(peak.progress):.3g} to {self._signed(progress):.3g}"
        )
        evidence += f", after a best of {self._signed(best):.3g}." if has_relapsed else "."
        return Finding(f"{self.subject} has collapsed", evidence, self._advice(), self.metric)

    @abstractmethod
    def _advice(self) -> str: ...


class LengthCollapse(Collapse):
    metric, subject = "train/response_tokens", "Answer length"

    def _advice(self) -> str:
        lower = self._now("optimizer.lr")
        if self._setting("algorithm.overlong_tokens"):
            lower = f"{self._now('algorithm.overlong_penalty')} or {lower}"
        advice = f"Lower {lower}, or raise {self._now('algorithm.kl_coef')}."
        if self._has_teacher:
            return advice
        return f"{advice} Check in the samples that {self._reward_key} does not favour giving up."


class EntropyCollapse(Collapse):
    metric, subject = "train/entropy", "Entropy"

    def _advice(self) -> str:
        advice = f"Lower {self._now('optimizer.lr')}, or raise "
        # The clip binds only with several updates on a rollout, and some corrections replace it.
        updates = self._setting("algorithm.epochs", 1) * self._setting("algorithm.minibatches", 1)
        if updates > 1 and self._setting("algorithm.correction") not in ("cispo", "dppo"):
            advice += f"{self._now('algorithm.clip_high')} or "
        return f"{advice}{self._now('algorithm.entropy_coef')}."


class FailingReward(Rule):
    def _read(self, step: Step) -> dict[str, float] | None:
        if not _has(step, "train/reward_errors"):
            return None
        figures = _figures(step, "reward_errors", "reward_timeouts", "left_out", "turns")
        groups = _number(step, "train/sampled_groups", self._setting("rollout.prompts_per_step", 0))
        planned = groups * self._setting("rollout.samples_per_prompt", 0)
        answers = _number(step, "train/responses", planned) or math.inf
        failed = (figures["reward_errors"] + figures["reward_timeouts"]) / answers
        # Beside a teacher, a reward need not apply to every row.
        left_out = 0.0 if "train/teacher_kl" in step else figures["left_out"]
        return figures | {"share": max(failed, left_out)}

    def _judge(self) -> Finding | None:
        if not self._is_above("share", FAILED_ANSWERS):
            return None
        share = self._mean("share")
        errors, timeouts = sum(self._values("reward_errors")), sum(self._values("reward_timeouts"))
        evidence = (
            f"{share:.0%} of the answers in {self._steps} got no score. Calls that raised or "
            f"crashed: {errors:.0f}. Calls that ran out of time: {timeouts:.0f}."
        )
        keys = ["reward.function", *["reward.extra"] * bool(self._setting("reward.extra"))]
        keys += [key for key in ("agent.environment", "agent.function") if self._setting(key)]
        code = " or ".join(keys)
        if timeouts > errors:
            metric = "train/reward_timeouts"
            advice = f"Raise {self._now('reward.timeout_seconds')}, or make {code} faster."
        elif errors:
            metric = "train/reward_errors"
            advice = f"Mend the code of {code}. A failed sample has the error as its failure."
        else:
            metric = "train/left_out"
            advice = f"Have {code} return a number for a wrong answer, since None leaves it out."
        return Finding("The reward is failing", evidence, advice, metric)


class Mismatch(Rule):
    min_steps = 1  # the alarm already averages over a step's tokens

    def _read(self, step: Step) -> dict[str, float] | None:
        if not _has(step, "train/mismatch_alarm"):
            return None
        return {
            "alarm": step["train/mismatch_alarm"],
            "error": _number(step, "train/token_mult_prob_error", math.inf),
            "has_experts": "moe/max_load" in step,
        }

    @property
    def first_step(self) -> int:
        return int(next(figures["step"] for figures in self._window if figures["alarm"]))

    def _judge(self) -> Finding | None:
        if not (alarms := sum(self._values("alarm"))):
            return None
        evidence = (
            "With the same weights, their probabilities of a token differed by a mean factor of "
            f"up to {max(self._values('error')):.4g}, which is more than rounding explains. "
            f"Alarms in {self._steps}: {alarms:.0f}."
        )
        cures = []
        if self._setting("rollout.keep_stale_cache"):
            cures.append("Set rollout.keep_stale_cache=false.")
        if self._mean("has_experts") and not self._setting("trainer.routing_replay"):
            cures.append("Set trainer.routing_replay=true, so that both use the same experts.")
        if self._setting("rollout.vllm_arguments"):
            cures.append("Take whatever changes the arithmetic out of rollout.vllm_arguments.")
        if self._setting("algorithm.correction", "auto") in ("auto", "none"):
            cures.append("algorithm.correction=tis corrects the loss for a small gap.")
        if self._setting("trainer.dtype") != "float32":
            cures.append("If the gap stays under trainer.dtype=float32, it is not rounding.")
        cures.append("Try the other rollout.engine to see if the sampler is at fault.")
        title = "Sampler and trainer are drifting apart"
        return Finding(title, evidence, " ".join(cures), "train/token_mult_prob_error")


class StaleSamples(Rule):
    def _read(self, step: Step) -> dict[str, float] | None:
        if not _has(step, "train/corrected_fraction"):
            return None
        return _figures(step, "corrected_fraction", "staleness")

    def _judge(self) -> Finding | None:
        corrected, staleness = self._mean("corrected_fraction"), self._mean("staleness")
        if not (staleness and self._is_above("corrected_fraction", CORRECTED_TOKENS)):
            return None
        return Finding(
            "The trainer is drifting away from its stale samples",
            f"The correction capped or masked {corrected:.0%} of the tokens in {self._steps}, "
            f"at a mean staleness of {staleness:.2g}.",
            f"Lower {self._now('rollout.max_staleness')} or {self._now('optimizer.lr')}.",
            "train/corrected_fraction",
        )


class WaitingTrainer(Rule):
    def _read(self, step: Step) -> dict[str, float] | None:
        seconds = _number(step, "time/step")
        if not (seconds and _has(step, "time/trainer_idle") and _has(step, "time/sampler_idle")):
            return None
        waited, generating = step["time/trainer_idle"], seconds - step["time/sampler_idle"]
        # Devices that the two share are not idle while the sampler generates on them.
        lost = waited if self._is_split else waited - generating
        return {
            "seconds": lost,
            "lost": lost / seconds,
            "generating": generating / seconds,
            **_figures(step, "turns"),
        }

    @property
    def _is_split(self) -> bool:
        return bool(self._setting("rollout.placement") == "split")

    def _judge(self) -> Finding | None:
        # A median leaves out the first step after a start, which always waits for a whole rollout.
        lost, seconds = median(self._values("lost")), median(self._values("seconds"))
        if lost <= MOST or seconds < MIN_WAIT_SECONDS:
            return None
        generating = median(self._values("generating"))
        evidence = (
            f"In {self._steps}, the trainer's devices were idle for {lost:.0%} of a step "
            f"({seconds:.1f} s), waiting for the rollout. The sampler generated for "
            f"{generating:.0%} of a step."
        )
        advice = self._advice(sampler_is_busy=generating > MOST)
        return Finding("The trainer mostly waits", evidence, advice, "time/trainer_idle")

    def _advice(self, *, sampler_is_busy: bool) -> str:
        is_asynchronous = self._setting("rollout.max_staleness")
        overlap = "Set rollout.max_staleness=2"
        if sampler_is_busy:
            advice = (
                f"Give the sampler more of the devices with {self._now('rollout.devices')}, or "
                "all of them with rollout.placement=colocated."
            )
            return advice if is_asynchronous else f"{overlap}, so that both work at once. {advice}"
        if is_asynchronous:
            overlap = f"Raise {self._now('rollout.max_staleness')}"
        advice = f"{overlap}, so that a step need not wait for its slowest group. If rewards "
        advice += f"queue, raise {self._now('reward.workers')}."
        if self._mean("turns"):
            advice += f" If a few tools hang, lower {self._now('agent.timeout_seconds')}."
        return advice


RULES: tuple[type[Rule], ...] = (
    CutOff,
    NoSignal,
    LengthCollapse,
    EntropyCollapse,
    FailingReward,
    Mismatch,
    StaleSamples,
    WaitingTrainer,
)


def _has(step: Step, metric: str) -> bool:
    value = step.get(metric)
    return isinstance(value, int | float) and math.isfinite(value)


def _number(step: Step, metric: str, default: float = 0.0) -> float:
    return float(step[metric]) if _has(step, metric) else default


def _figures(step: Step, *names: str) -> dict[str, float]:
    """Returns these training metrics under their short names, with 0 for one that is absent."""
    return {name: _number(step, f"train/{name}") for name in names}
