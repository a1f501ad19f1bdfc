"""Defines the recipe and its sections. docs/keys.md is generated from the keys' docstrings."""

import math
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from galley.family.shrink import Division
from galley.hardware import AcceleratorPlatform
from galley.recipe.agent import DEFAULT_FURTHER_TOKENS, Agent
from galley.recipe.algorithms import (
    ALGORITHMS,
    DEFAULT_ALGORITHM,
    Algorithm,
    Distill,
    Offline,
    PolicyGradient,
)
from galley.recipe.columns import UNREAD_COLUMNS
from galley.recipe.data import Data, ValidationSet
from galley.recipe.logging import Logging
from galley.recipe.model import Lora, Model
from galley.recipe.reward import Reward
from galley.recipe.rollout import Rollout
from galley.recipe.section import Section, Text
from galley.recipe.validation import SAMPLING_KEYS, Validation

Beta = Annotated[float, Field(ge=0, lt=1)]


class Trainer(Section):
    backend: Literal["fsdp", "megatron"] = "fsdp"
    """`fsdp` trains the transformers model, with FSDP2 on several devices."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute dtype. `auto` is float32 on a CPU, else bfloat16. Master weights are float32."""
    packing: bool = True
    """Packs samples without padding, with each shared prefix once. `false` pads them instead."""
    tokens_per_microbatch: PositiveInt = 4096
    """Limits the tokens in a forward pass. A longer sample's shared prefix is not counted."""
    recompute: bool = False
    """Recompute each layer in the backward pass: less memory, about a third more time."""
    tp: PositiveInt = 1
    """Tensor parallelism: ranks that divide each layer. Megatron only."""
    sequence_parallel: bool = True
    """Under `tp`, also divide the tokens between layers."""
    pp: PositiveInt = 1
    """Pipeline stages. Megatron only."""
    vpp: PositiveInt = 1
    """Virtual stages on each pipeline stage, interleaved."""
    first_stage_layers: PositiveInt | None = None
    """Layers on the first pipeline stage, if not an even share."""
    last_stage_layers: PositiveInt | None = None
    """Layers on the last pipeline stage, if not an even share."""
    cp: PositiveInt = 1
    """Context parallelism: ranks that divide a micro-batch's tokens."""
    ep: PositiveInt = 1
    """Expert parallelism: ranks that divide the experts. Megatron only."""
    etp: PositiveInt = 1
    """Ranks that divide each expert. Megatron only."""
    length_multiple: PositiveInt | None = None
    """Rows are padded to a multiple of this many tokens; by default `tp` x `cp` x 2 if divided."""
    offload_params: bool = False
    """Keep weights, gradients and optimizer on the host, and fetch a layer at a time. FSDP only."""
    offload_optimizer: bool = False
    """Keep the optimizer's state on the host between updates."""
    keep_unsharded: bool = True
    """Where the plan finds room, FSDP2 keeps whole gradients and weights between micro-batches."""
    routing_replay: bool = False
    """The policy sends each token to the experts that the sampler chose for it."""

    @property
    def replica_size(self) -> int:
        return self.tp * self.pp * self.cp

    @property
    def megatron_degrees(self) -> tuple[int, ...]:
        """The numbers that decide Megatron's process groups."""
        return self.tp, self.pp, self.vpp, self.cp, self.ep, self.etp

    @property
    def least_length_multiple(self) -> int:
        return self.tp * self.cp * 2 if self.tp * self.cp > 1 else 1

    @property
    def microbatch_count_multiple(self) -> int:
        """Returns what must divide a rank's count of micro-batches: `pp`, if it is interleaved."""
        return self.pp if self.vpp > 1 else 1

    @property
    def row_multiple(self) -> int:
        return self.length_multiple or self.least_length_multiple

    @model_validator(mode="after")
    def _keys_suit_the_backend(self) -> Self:
        if self.backend == "fsdp":
            keys = ("tp", "pp", "vpp", "ep", "etp", "first_stage_layers", "last_stage_layers")
            self.refuse_changed(*keys, because="on fsdp: set trainer.backend=megatron")
        else:
            self.refuse_changed("offload_params", "keep_unsharded", because="on megatron")
        if self.tp == 1:
            self.refuse_changed("sequence_parallel", because="without tp")
        if self.offload_params:
            self.refuse_changed(
                "offload_optimizer", because="with offload_params, which includes it"
            )
        return self


class Cluster(Section):
    launcher: Literal["local", "ray"] = "local"
    """`local` is this host. `ray` joins a running cluster, or starts a private one here."""
    nodes: PositiveInt = 1
    """The number of nodes. Several need `ray`, and a shared filesystem for the run and model."""
    devices_per_node: PositiveInt = 1
    """The devices on each node. Those that `tp`, `pp` and `cp` leave over are data parallel."""
    platforms: list[AcceleratorPlatform] = []
    """The platforms that the recipe is sized for. It is a default there, and warns elsewhere."""
    wait_minutes: PositiveFloat = 2.0
    """How long to wait for a Ray cluster to have that many devices free."""
    timeout_minutes: PositiveFloat = 120.0
    """The run ends, naming the late ranks, when none has answered for this long."""

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node

    @property
    def shape(self) -> str:
        return f"{self.nodes}n{self.devices_per_node}d"

    @model_validator(mode="after")
    def _keys_suit_the_launcher(self) -> Self:
        if self.launcher == "local":
            self.refuse_changed("wait_minutes", because="without cluster.launcher=ray")
        return self


class Optimizer(Section):
    lr: PositiveFloat = 1e-6
    """AdamW's peak learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After warm-up, `linear` and `cosine` fall towards `min_lr` over the run's steps."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises to `lr`."""
    min_lr: NonNegativeFloat = 0.0
    """The learning rate at which a decaying schedule ends."""
    beta1: Beta = 0.9
    """Decay of the gradient's running mean."""
    beta2: Beta = 0.999
    """Decay of the squared gradient's running mean."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon, which is added to its denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay."""
    no_weight_decay: list[Text] | None = None
    """Globs over tensor names, such as `*norm*`. `null` exempts every one-dimensional tensor."""
    lr_scale: dict[Text, NonNegativeFloat] = {}
    """Globs over tensor names, each with a factor of the learning rate. The last match counts."""
    max_grad_norm: PositiveFloat | None = 1.0
    """The gradient is scaled down to this norm. `null` leaves it alone."""

    @model_validator(mode="after")
    def _schedule_is_consistent(self) -> Self:
        if self.schedule == "constant":
            self.refuse_changed("min_lr", because="with a constant schedule")
        if not self.weight_decay:
            self.refuse_changed("no_weight_decay", because="without weight_decay")
        if self.min_lr > self.lr:
            raise ValueError(f"'min_lr' ({self.min_lr}) is above 'lr' ({self.lr})")
        return self


class Run(Section):
    dir: Text | None = None
    """The run folder. By default under `runs/`, named for the recipe and its overrides."""
    steps: NonNegativeInt = 100
    """The number of steps to train. A larger number continues a finished run."""
    epochs: PositiveFloat | None = None
    """Passes over the training rows, in place of `steps`. A larger number continues a run."""
    seed: NonNegativeInt = 0
    """Decides data order, sampling and random weights."""
    max_minutes: PositiveFloat | None = None
    """Save and exit in time to have ended by then. Each start of the command has this long."""
    max_restarts: NonNegativeInt = 0
    """How often a dead or silent worker leads to a restart from the last checkpoint."""
    profile: list[PositiveInt] = []
    """Each rank writes a trace of these steps to `profiles/` in the run folder."""

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.epochs is not None and "steps" in self.model_fields_set:
            raise ValueError("'steps' and 'epochs' both say how long to train: give one of them")
        return self

    @model_serializer(mode="wrap")
    def _without_unused_steps(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leaves `steps` out beside `epochs`, so that a dumped recipe loads again."""
        keys: dict[str, Any] = dump(self)
        if self.epochs is not None:
            keys.pop("steps", None)
        return keys


class Checkpoint(Section):
    every: PositiveInt | None = 50
    """Steps between checkpoints; the last step always has one. `null` saves only if stopped."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints stay."""
    keep_best: bool = False
    """Also save and keep the step with the highest `val/reward`, or the lowest `val/loss`."""
    background: bool = False
    """Keep training while files are written, from a host copy of 12 bytes per parameter."""

    @model_validator(mode="after")
    def _keeps_something(self) -> Self:
        if self.every is None:
            self.refuse_changed(
                "keep", "keep_best", "background", because="when no checkpoint is saved"
            )
        return self


class Recipe(Section):
    """A whole, validated training job. Make one with `galley.load_recipe`."""

    algorithm: Algorithm = ALGORITHMS[DEFAULT_ALGORITHM].model_validate({})
    model: Model
    lora: Lora = Lora()
    data: Data
    agent: Agent = Agent()
    reward: Reward = Reward()
    rollout: Rollout = Rollout()
    trainer: Trainer = Trainer()
    cluster: Cluster = Cluster()
    optimizer: Optimizer = Optimizer()
    validation: Validation = Validation()
    run: Run = Run()
    checkpoint: Checkpoint = Checkpoint()
    logging: Logging = Logging()

    @model_validator(mode="before")
    @classmethod
    def _environment_scores_by_default(cls, tree: Any) -> Any:
        match tree:
            case {"agent": {"environment": str()}} if isinstance(tree.get("reward", {}), dict):
                return tree | {"reward": {"function": None, **tree.get("reward", {})}}
        return tree

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        can_lack_reward = self.agent.reads_rows or self.algorithm.needs.reward_is_optional
        if self.reward.function is None and not can_lack_reward:
            if "teacher" in self.algorithm.needs.models:
                raise ValueError(
                    "algorithm.reward_coef needs a reward, and reward.function is null"
                )
            raise ValueError("reward.function: null needs agent.environment or agent.function")
        if self.reward.function is None and not self.agent.reads_rows:
            self.reward.refuse_changed(
                "weight", "arguments", because="in reward without a function"
            )
        if self.agent.function:
            because = "in data with agent.function, whose program writes its own messages"
            self.data.refuse_changed("system_prompt", because=because)
        if self.data.validation is None:
            self.validation.refuse_changed(because="with data.validation: null")
            self.checkpoint.refuse_changed("keep_best", because="with data.validation: null")
        algorithm, rollout = self.algorithm, self.rollout
        if not self.lora.is_set:
            rollout.refuse_changed("merge_lora", because="in rollout without lora.rank")
        if rollout.max_staleness:
            because = "in agent with rollout.max_staleness, since such a run never repeats exactly"
            self.agent.refuse_changed("max_stall_seconds", because=because)
        sources = self.data.sources + self.data.validation_sources
        for columns in (self.data.columns, *(source.columns for source in sources)):
            keys = UNREAD_COLUMNS[algorithm.needs.data]
            columns.refuse_changed(*keys, because=f"in data.columns under {algorithm.name}")
        if algorithm.needs.rollouts:
            cast(PolicyGradient, algorithm).check_rollout(
                rollout.prompts_per_step, rollout.samples_per_prompt, self.longest_response
            )
            self._check_validation_sampling()
            return self
        for name, section in (("rollout", rollout), ("agent", self.agent), ("reward", self.reward)):
            section.refuse_changed(because=f"in {name}: {algorithm.name} samples nothing")
        because = f"{algorithm.name} samples nothing"
        self.logging.refuse_changed("samples", because=f"in logging: {because}")
        self.trainer.refuse_changed("routing_replay", because=f"in trainer: {because}")
        self.validation.refuse_changed(*SAMPLING_KEYS, because=f"in validation: {because}")
        for name, own in self.data.named_sets.items():
            own.refuse_changed("reward", "samples", because=f"in the set {name}: {because}")
        return self

    def _check_validation_sampling(self) -> None:
        sets = {name: recipe.rollout for name, recipe in self.for_validation.items()}
        greedy = {name: rollout for name, rollout in sets.items() if not rollout.temperature}
        for name, rollout in greedy.items():
            # An agent's environment may be random, so its greedy episodes can differ.
            if rollout.samples_per_prompt > 1 and not self.agent.is_set:
                has_own = name and self.data.named_sets[name].samples
                key = f"data.validation.{name}.samples" if has_own else "validation.samples"
                raise ValueError(
                    "validation.temperature=0 is greedy, so several samples would be the same. "
                    f"Set {key}=1"
                )
        if greedy and greedy.keys() == sets.keys():
            because = "in a greedy validation: set validation.samples or validation.temperature"
            self.validation.refuse_changed("top_k", "top_p", because=because)

    def with_keys(self, section: str, **keys: Any) -> Self:
        """Returns a copy with other values for these keys of a section. They are not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=keys)})

    @property
    def for_teacher(self) -> Self | None:
        """This recipe with the teacher's model and layout in place of the policy's, if any."""
        if "teacher" not in self.algorithm.needs.models:
            return None
        keys, policy = cast(Distill, self.algorithm), self.trainer
        inherited = {"cp": policy.cp, "tokens_per_microbatch": policy.tokens_per_microbatch}
        layout: dict[str, Any] = inherited | keys.teacher_layout.model_dump(exclude_none=True)
        sections = {
            "model": keys.teacher_model,
            "lora": Lora(),
            "trainer": Trainer(dtype=policy.dtype, packing=policy.packing, **layout),
        }
        unsampled = self.with_keys("rollout", tp=1)  # vLLM's layout need not suit the teacher
        return unsampled.model_copy(update=sections)

    @property
    def for_validation(self) -> dict[str | None, Self]:
        """For each validation set, this recipe with that set's rows, sampling and reward.

        Validation data without names is one set, whose name is None.
        """
        if sets := self.data.named_sets:
            return {name: self._for_set(keys) for name, keys in sets.items()}
        return {None: self._for_set(None)} if self.data.validation else {}

    def _for_set(self, own: ValidationSet | None) -> Self:
        keys = self.validation
        samples, rows = (own and own.samples) or keys.samples, (own and own.rows) or keys.rows
        by_default = self.rollout.temperature if samples > 1 else 0.0
        sampled = self.with_keys(
            "rollout",
            samples_per_prompt=samples,
            temperature=by_default if keys.temperature is None else keys.temperature,
            top_k=keys.top_k,
            top_p=keys.top_p,
            max_new_tokens=keys.max_new_tokens or self.rollout.max_new_tokens,
        ).with_keys("validation", rows=rows)
        return sampled.with_keys("reward", **dict(own.reward)) if own and own.reward else sampled

    @property
    def rewards(self) -> list[Reward]:
        """The reward of training, and then each other one that a validation set has."""
        every = [recipe.reward for recipe in (self, *self.for_validation.values())]
        return [reward for place, reward in enumerate(every) if reward not in every[:place]]

    @property
    def layouts(self) -> list[Trainer]:
        """The policy's trainer settings, and then those of any teacher."""
        return [recipe.trainer for recipe in (self, self.for_teacher) if recipe]

    @property
    def division(self) -> Division:
        """The numbers by which a trimmed model's widths, layers and experts must be divisible."""
        trainer = self.trainer
        is_uneven = trainer.first_stage_layers or trainer.last_stage_layers
        tensor = math.lcm(trainer.tp, trainer.etp, self.rollout.tp)
        experts = math.lcm(trainer.ep, self.rollout.tp if self.rollout.expert_parallel else 1)
        return Division(tensor, 1 if is_uneven else trainer.pp * trainer.vpp, experts)

    @property
    def rows_per_step(self) -> int:
        if self.algorithm.needs.rollouts:
            return self.rollout.prompts_per_step
        return cast(Offline, self.algorithm).rows_per_step

    @property
    def max_rows_in_flight(self) -> int:
        """The most rows that are being sampled, or wait to be trained, at once."""
        return self.rows_per_step * (1 + self.rollout.max_staleness)

    @property
    def samples_per_row(self) -> int:
        if self.algorithm.needs.rollouts:
            return self.rollout.samples_per_prompt
        return 2 if self.algorithm.needs.data == "preferences" else 1

    @property
    def longest_response(self) -> int:
        """The most tokens that follow a prompt, with all of an agent's turns and results."""
        if self.agent.is_set:
            return self.agent.max_tokens or self.rollout.max_new_tokens + DEFAULT_FURTHER_TOKENS
        if self.algorithm.needs.rollouts:
            return self.rollout.max_new_tokens
        return cast(Offline, self.algorithm).max_response_tokens

    @property
    def longest_sequence(self) -> int:
        """The most tokens of a prompt and its response, in training or in validation."""
        responses = (recipe.longest_response for recipe in (self, *self.for_validation.values()))
        return self.data.max_prompt_tokens + max(responses)
