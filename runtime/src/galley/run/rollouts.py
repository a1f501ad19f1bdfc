"""Starts the sampler, the agent and the buffer, and gets a session's rollouts from them."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from galley.cluster.group import WorkerGroup
from galley.data.encoding import Prompt
from galley.data.stream import PromptStream
from galley.errors import InputError
from galley.family import Quirk
from galley.recipe import Recipe
from galley.rewards.loading import TrainerState
from galley.rewards.scorer import Scorer
from galley.rollout.agents import Agent
from galley.rollout.buffer import BufferSettings, RolloutBuffer
from galley.rollout.episode import Rollout
from galley.rollout.groups import GroupPlayer
from galley.rollout.pacing import Pacing
from galley.rollout.probe import Probe
from galley.rollout.weight_sync import WeightSync
from galley.run.agent import episode_limits, open_agent
from galley.run.inputs import Inputs
from galley.sampler.base import Sampler, SamplingParams
from galley.sampler.start import start_sampler
from galley.trainer.backend import PARTS
from galley.trainer.trainer import Trainer


@dataclass(frozen=True)
class Rollouts:
    """Produces a session's rollouts. Each comes with the seconds that its weight sync took."""

    sampler: Sampler
    player: GroupPlayer
    validation_players: dict[str | None, GroupPlayer]
    """For each validation set, a player with its reward and its limits."""
    buffer: RolloutBuffer
    sync: WeightSync

    def next_groups(self, count: int, step: int) -> tuple[Rollout, float]:
        """Returns finished groups of training rows, which may be as stale as the recipe allows."""
        buffer, sync, sync_seconds = self.buffer, self.sync, 0.0
        # If enough groups have finished, a colocated sampler would be woken only to sleep again.
        if sync.overlaps or not buffer.is_ready(count, sync.version):
            sync_seconds = sync.wake_sampler()
            buffer.fill(count, sync.version, step)
        sync.note_rollout()
        rollout = buffer.take(count, sync.version)
        if sync.probe:
            sync.probe.prompt = rollout.episodes[0].prompt.tokens
        return rollout, sync_seconds

    def groups_of(
        self,
        player: GroupPlayer,
        rows: Sequence[Prompt],
        group_size: int,
        params: SamplingParams,
        seed: int,
        state: TrainerState,
        *,
        training: bool,
    ) -> tuple[Rollout, float]:
        """Returns a group for each of these rows, all drawn by the policy's present weights."""
        sync_seconds = self.sync.wake_sampler()
        groups = player.start(rows, group_size, params, seed, state)
        return player.collect(groups, training=training), sync_seconds

    def player_of(self, rows: Sequence[Prompt]) -> GroupPlayer:
        """Returns the player that has the reward of these rows."""
        name = set_name_of(rows)
        return self.player if name is None else self.validation_players[name]


def set_name_of(rows: Sequence[Prompt]) -> str | None:
    """Returns the name of the validation set that all these rows are in, if they are in one."""
    if len(names := {row.set_name for row in rows}) > 1:
        raise InputError(
            "These rows are of several validation sets, and each has its own reward. Sample one "
            "set at a time, as session.run() does."
        )
    return names.pop()


def sampling_params(
    recipe: Recipe, stop_ids: frozenset[int], *, greedy: bool = False
) -> SamplingParams:
    rollout = recipe.rollout
    params = SamplingParams(rollout.max_new_tokens, stop_ids, stop=tuple(rollout.stop))
    if greedy or not rollout.temperature:
        return replace(params, temperature=0.0)
    return replace(
        params, temperature=rollout.temperature, top_k=rollout.top_k, top_p=rollout.top_p
    )


@contextmanager
def open_rollouts(
    inputs: Inputs,
    stream: PromptStream,
    workers: WorkerGroup,
    policy: Trainer,
    trainers: Collection[Trainer],
    quirks: Sequence[Quirk],
    sampler_is_resident: bool,
) -> Iterator[Rollouts]:
    recipe, rollout, tokenizer = inputs.recipe, inputs.recipe.rollout, inputs.tokenizer
    params = sampling_params(recipe, tokenizer.stop_ids)
    is_split = rollout.placement == "split"
    if not is_split and (rollout.engine == "vllm" or workers.distributed):
        for trainer in trainers:  # the sampler's own weights need the room
            trainer.offload(*PARTS)
    with ExitStack() as stack:
        sampler = start_sampler(workers, policy, recipe, quirks, is_resident=sampler_is_resident)
        stack.callback(sampler.close)
        agents: dict[Scorer, Agent] = {}

        def player_for(keys: Recipe, set_name: str | None = None) -> GroupPlayer:
            scorer = inputs.scorers.of_set(set_name)
            if scorer not in agents:
                opening = open_agent(keys, inputs.toolbox, scorer, sampler.loop)
                agents[scorer] = stack.enter_context(opening)
            limits = episode_limits(keys, inputs.source.text_config["vocab_size"])
            return GroupPlayer(agents[scorer], limits, sampler, workers.pool, scorer, tokenizer)

        player = player_for(recipe)
        validating = {name: player_for(keys, name) for name, keys in recipe.for_validation.items()}
        pacing = Pacing(rollout.prompts_per_step, rollout.max_staleness)
        settings = BufferSettings(
            pacing, rollout.samples_per_prompt, params, recipe.run.seed, recipe.run.steps
        )
        buffer = RolloutBuffer(player, stream, settings)
        stack.callback(buffer.clear)
        probe = None
        if rollout.max_staleness:
            (first,) = PromptStream(inputs.train, recipe.run.seed).take(1)
            keeps = rollout.keep_stale_cache or recipe.trainer.routing_replay
            probe = Probe(
                sampler, workers.pool, policy, params, first.tokens, keeps_stale_context=keeps
            )
        overlaps = is_split and rollout.max_staleness > 0
        sync = WeightSync(sampler, policy, trainers, probe, overlaps=overlaps)
        yield Rollouts(sampler, player, validating, buffer, sync)
