"""Defines the `algorithm` section, whose keys depend on its `name`."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from galley.recipe.hub_names import is_hub_model
from galley.recipe.model import Model, Trim
from galley.recipe.section import Fraction, Section, Text


@dataclass(frozen=True)
class Needs:
    """Declares what an algorithm needs. Other code reads this, never the algorithm's name."""

    data: Literal["prompts", "demonstrations", "preferences"]
    """What a row holds: a prompt to sample from, answers to imitate, or a pair of answers."""
    models: tuple[Literal["reference", "critic", "teacher"], ...] = ()
    """The models that it keeps on the devices beside the policy."""
    precomputed_reference: bool = False
    """True if the starting model scores all the rows before the first step, and is not kept."""
    updates: int = 1
    """The number of optimizer updates that the policy gets in one step."""
    reward_is_optional: bool = False
    """True if a reward only measures the answers, so that rows need nothing for it to score."""

    @property
    def rollouts(self) -> bool:
        """True if it samples from the policy and scores the answers with a reward."""
        return self.data == "prompts"


class PolicyGradient(Section):
    """Holds the keys that every algorithm with rollouts has."""

    clip: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The probability ratio is clipped to 1 ± this, which binds with several updates a rollout."""
    clip_high: PositiveFloat | None = None
    """If set, the ratio is clipped above at 1 + this, and `clip` sets only the lower bound."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Caps the ratio where the advantage is negative, as in dual-clip PPO."""
    ratio: Literal["token", "sequence"] = "token"
    """`sequence` gives each token its answer's geometric mean ratio, as in GSPO."""
    loss_normalization: Literal["token", "sequence", "constant"] = "token"
    """Averages the loss over tokens, over each answer's own mean, or over the token budget."""
    correction: Literal["auto", "none", "tis", "icepop", "cispo", "dppo", "bypass"] = "auto"
    """Corrects the loss for the sampler's policy. `auto` is `tis` if a rollout is stale."""
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    """Bounds the correction's ratio above. Under `auto`, it turns `tis` on for all samples."""
    importance_floor: Annotated[float, Field(gt=0, le=1)] = 0.5
    """`icepop` masks the tokens whose ratio is below this."""
    dppo_divergence: Literal["total_variation", "kl"] = "total_variation"
    """How `dppo` measures the move of a token's probability since it was sampled."""
    dppo_threshold: PositiveFloat | None = None
    """`dppo` masks a token that has moved further. By default 0.2, or 0.05 with `kl`."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    kl_coef: NonNegativeFloat = 0.0
    """The weight of the KL to the starting model. Above 0, a frozen copy of it is kept."""
    reward_clip: PositiveFloat | None = None
    """Rewards are clipped to ± this."""
    advantage_clip: PositiveFloat | None = None
    """Advantages are clipped to ± this."""
    mask_overlong: bool = False
    """Answers and episodes that a limit cut off are left out of the loss."""
    overlong_tokens: NonNegativeInt = 0
    """Over this many last tokens of the budget, a penalty rises to `overlong_penalty`."""
    overlong_penalty: PositiveFloat = 1.0
    """An answer of the full length loses this much of its reward."""
    epochs: PositiveInt = 1
    """The number of passes over each rollout."""
    minibatches: PositiveInt = 1
    """The number of optimizer updates in a pass. Each takes its share of the prompts."""

    @property
    def needs(self) -> Needs:
        updates = self.epochs * self.minibatches
        return Needs("prompts", ("reference",) if self.kl_coef else (), updates=updates)

    @property
    def kl_loss_coef(self) -> float:
        return self.kl_coef

    @property
    def needs_old_policy(self) -> bool:
        """True if the loss compares the policy with itself as it was before the step's updates."""
        return self.correction not in ("cispo", "dppo", "bypass")

    def check_rollout(self, prompts: int, samples_per_prompt: int, budget: int) -> None:
        """Raises ValueError if these keys cannot work with a rollout of that size."""
        if self.minibatches > prompts:
            raise ValueError(
                f"algorithm.minibatches ({self.minibatches}) is above "
                f"rollout.prompts_per_step ({prompts}): each needs a prompt"
            )
        if self.overlong_tokens > budget:
            raise ValueError(
                f"algorithm.overlong_tokens ({self.overlong_tokens}) is above "
                f"rollout.max_new_tokens, or an agent's max_tokens ({budget})"
            )

    @model_validator(mode="after")
    def _keys_can_bind(self) -> Self:
        correction, clip_keys = self.correction, ("clip", "clip_high", "dual_clip", "ratio")
        if correction in ("cispo", "dppo"):
            self.refuse_changed(*clip_keys, because=f"with {correction}, which replaces the clip")
        elif self.needs.updates == 1 and correction != "bypass":
            because = "with one update a rollout, where the ratio is 1: raise epochs or minibatches"
            self.refuse_changed(*clip_keys, because=because)
        if correction in ("none", "bypass"):
            self.refuse_changed("importance_cap", because=f"with correction: {correction}")
        if correction != "icepop":
            self.refuse_changed("importance_floor", because="without correction: icepop")
        if correction != "dppo":
            keys = ("dppo_divergence", "dppo_threshold")
            self.refuse_changed(*keys, because="without correction: dppo")
        if not self.overlong_tokens:
            self.refuse_changed("overlong_penalty", because="without overlong_tokens")
        return self


class DynamicSampling(Section):
    min_reward: float | None = None
    """Also drop groups whose mean reward is below this."""
    max_reward: float | None = None
    """Also drop groups whose mean reward is above this."""
    max_rounds: PositiveInt = 4
    """A step samples at most this many batches of prompts, and then trains on what it has."""

    @model_validator(mode="after")
    def _range_is_open(self) -> Self:
        low, high = self.min_reward, self.max_reward
        if low is not None and high is not None and low > high:
            raise ValueError(f"'min_reward' ({low}) is above 'max_reward' ({high})")
        return self


class GroupRelative(PolicyGradient):
    """Holds the keys that turn a group's rewards into advantages."""

    baseline: Literal["group_mean", "leave_one_out", "batch_mean", "none"] = "group_mean"
    """This is subtracted from each reward. `leave_one_out` is the rest of the group's mean."""
    normalize: Literal["group", "batch", "none"] = "group"
    """Divides the advantages by the standard deviation of the group's or the batch's rewards."""

    @property
    def compares_answers(self) -> bool:
        return self.baseline in ("group_mean", "leave_one_out")

    @model_validator(mode="after")
    def _spread_suits_the_baseline(self) -> Self:
        if self.normalize == "group" and self.baseline in ("batch_mean", "none"):
            raise ValueError(
                f"with baseline: {self.baseline}, set normalize to batch or none, since a group's "
                "own spread can be arbitrarily small beside its distance from that baseline"
            )
        return self

    def check_rollout(self, prompts: int, samples_per_prompt: int, budget: int) -> None:
        if self.compares_answers and samples_per_prompt < 2:
            raise ValueError("GRPO compares answers: rollout.samples_per_prompt must be 2 or more")
        super().check_rollout(prompts, samples_per_prompt, budget)


class Grpo(GroupRelative):
    name: Literal["grpo"] = "grpo"
    dynamic_sampling: DynamicSampling | None = None
    """Replace groups whose rewards are all equal by sampling more prompts. `{}` turns it on."""

    @property
    def compares_answers(self) -> bool:
        return super().compares_answers or self.dynamic_sampling is not None


class TeacherLayout(Section):
    backend: Literal["fsdp", "megatron"] = "fsdp"
    """The teacher's backend, on the policy's ranks. `fsdp` suits any model and number of ranks."""
    tp: PositiveInt = 1
    """As `trainer.tp`."""
    pp: PositiveInt = 1
    """As `trainer.pp`."""
    cp: PositiveInt | None = None
    """As `trainer.cp`, which is its default."""
    ep: PositiveInt = 1
    """As `trainer.ep`."""
    tokens_per_microbatch: PositiveInt | None = None
    """As `trainer.tokens_per_microbatch`, which is its default."""
    offload_params: bool = False
    """Keep the teacher's weights on the host, and fetch a layer at a time. FSDP only."""

    @model_validator(mode="after")
    def _keys_suit_the_backend(self) -> Self:
        if self.backend == "fsdp":
            self.refuse_changed("tp", "pp", "ep", because="on fsdp: set its backend to megatron")
        else:
            self.refuse_changed("offload_params", because="on megatron")
        return self


class Distill(GroupRelative):
    name: Literal["distill"] = "distill"
    teacher: Text
    """The Hub id or the folder of a model with the policy's tokenizer."""
    teacher_revision: Text | None = None
    """As `model.revision`, for the teacher."""
    teacher_trim: Trim | None = None
    """As `model.trim`, for the teacher. Setting `teacher` drops an inherited one."""
    teacher_layout: TeacherLayout = TeacherLayout()
    """How the teacher is divided among the ranks."""
    teacher_coef: PositiveFloat = 1.0
    """The weight of the teacher's log-probability minus the policy's, in a token's advantage."""
    reward_coef: NonNegativeFloat = 0.0
    """The weight of GRPO's advantage, in a token's advantage. At 0 a reward is only logged."""

    @property
    def needs(self) -> Needs:
        needs = replace(super().needs, reward_is_optional=not self.reward_coef)
        return replace(needs, models=(*needs.models, "teacher"))

    @property
    def compares_answers(self) -> bool:
        return super().compares_answers and self.reward_coef > 0

    @property
    def teacher_model(self) -> Model:
        return Model(path=self.teacher, revision=self.teacher_revision, trim=self.teacher_trim)

    @model_validator(mode="after")
    def _teacher_keys_can_bind(self) -> Self:
        if not self.reward_coef:
            keys = ("baseline", "normalize", "reward_clip", "overlong_tokens")
            self.refuse_changed(*keys, because="without reward_coef")
        if not is_hub_model(self.teacher):
            self.refuse_changed("teacher_revision", because=f"on the local folder {self.teacher}")
        return self


class Ppo(PolicyGradient):
    name: Literal["ppo"] = "ppo"
    gamma: Fraction = 1.0
    """The discount for each token."""
    gae_lambda: Fraction = 0.95
    """GAE's lambda. At 1 advantages come from whole returns, and at 0 from the next value."""
    whiten_advantages: bool = True
    """Scale a step's advantages to mean 0 and variance 1."""
    kl_in: Literal["reward", "loss"] = "reward"
    """Chooses whether the KL term is subtracted from the reward or added to the loss."""
    value_clip: PositiveFloat | None = 0.2
    """A value gains nothing by moving further than this within a step."""
    critic_lr: PositiveFloat = 1e-5
    """The critic's peak learning rate. Its other settings are those of `optimizer`."""
    critic_warmup_steps: NonNegativeInt = 0
    """Only the critic learns during this many first steps."""

    @property
    def needs(self) -> Needs:
        return replace(super().needs, models=(*super().needs.models, "critic"))

    @property
    def kl_loss_coef(self) -> float:
        return self.kl_coef if self.kl_in == "loss" else 0.0

    @model_validator(mode="after")
    def _critic_keys_can_bind(self) -> Self:
        if not self.kl_coef:
            self.refuse_changed("kl_in", because="without kl_coef")
        if self.needs.updates == 1:
            self.refuse_changed("value_clip", because="with one update a rollout")
        return self


class Offline(Section):
    """Holds the keys that every algorithm without rollouts has."""

    rows_per_step: PositiveInt = 32
    """The number of rows in a step."""
    max_response_tokens: PositiveInt = 1024
    """Rows with more tokens after their first prompt are reported and left out."""


class Dpo(Offline):
    name: Literal["dpo"] = "dpo"
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """The loss on each pair."""
    beta: PositiveFloat = 0.1
    """A larger beta holds the policy closer to the starting model."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The assumed share of pairs that are labelled the wrong way round."""

    @property
    def needs(self) -> Needs:
        return Needs("preferences", precomputed_reference=True)

    @model_validator(mode="after")
    def _smoothing_applies(self) -> Self:
        if self.loss == "ipo":
            self.refuse_changed("label_smoothing", because="with the ipo loss")
        return self


class Sft(Offline):
    name: Literal["sft"] = "sft"

    @property
    def needs(self) -> Needs:
        return Needs("demonstrations")


def _named(section: Any) -> Any:
    return {"name": DEFAULT_ALGORITHM, **section} if isinstance(section, dict) else section


AlgorithmSection = Grpo | Ppo | Dpo | Sft | Distill
ALGORITHMS: dict[str, type[AlgorithmSection]] = {
    "grpo": Grpo,
    "ppo": Ppo,
    "dpo": Dpo,
    "sft": Sft,
    "distill": Distill,
}
DEFAULT_ALGORITHM = "grpo"
Algorithm = Annotated[AlgorithmSection, Field(discriminator="name"), BeforeValidator(_named)]
