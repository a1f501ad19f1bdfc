"""Starts the sampler, the agent and the buffer, and gets a session's rollouts from them."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from galley.cluster.group import WorkerGroup
from galley.data.encoding import Prompt
from galley.data.stream import PromptStream
from galley.family import Quirk
from galley.rewards.loading import TrainerState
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
        groups = self.player.start(rows, group_size, params, seed, state)
        return self.player.collect(groups, training=training), sync_seconds


def sampling_params(inputs: Inputs, *, greedy: bool = False) -> SamplingParams:
    rollout = inputs.recipe.rollout
    params = SamplingParams(
        rollout.max_new_tokens, inputs.tokenizer.stop_ids, stop=tuple(rollout.stop)
    )
    if greedy:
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
) -> Iterator[Rollouts]:
    recipe, rollout, params = inputs.recipe, inputs.recipe.rollout, sampling_params(inputs)
    is_split = rollout.placement == "split"
    if not is_split and (rollout.engine == "vllm" or workers.distributed):
        for trainer in trainers:  # the sampler's own weights need the room
            trainer.offload(*PARTS)
    with ExitStack() as stack:
        sampler = start_sampler(workers, policy, recipe, quirks)
        stack.callback(sampler.close)
        agent = stack.enter_context(open_agent(inputs, sampler.loop))
        limits = episode_limits(inputs)
        player = GroupPlayer(agent, limits, sampler, workers.pool, inputs.scorer, inputs.tokenizer)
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
        yield Rollouts(sampler, player, buffer, sync)
