"""A verifiers environment of two turns. Only verifiers' own Python can import it."""

import json
import os
from pathlib import Path

import verifiers.v1 as vf

__all__ = ["DiceEnv", "DiceTaskset"]


class DiceTask(vf.Task[vf.TaskData]):
    @vf.reward(weight=1.0)
    async def length(self, trace: vf.Trace) -> float:
        return len(trace.last_reply) / 100


class DiceTaskset(vf.Taskset[DiceTask, vf.TasksetConfig]):
    def load(self):
        prompts = (f"Guess die {number}." for number in range(8))
        return [DiceTask(vf.TaskData(prompt=prompt), self.config.task) for prompt in prompts]


class DiceConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class DiceEnv(vf.Env[DiceConfig]):
    async def run(self, task, agents):
        async with agents.player.interaction(task) as interaction:
            await interaction.turn()
            await interaction.turn("Guess again.")
        trace = interaction.trace
        sampled = [
            token
            for node in trace.nodes
            if node.sampled
            for token, is_sampled in zip(node.token_ids, node.mask, strict=True)
            if is_sampled
        ]
        record = {"sampled": sampled, "reward": trace.reward}
        Path(os.environ["DICE_RECORDS"], f"{trace.id}.json").write_text(json.dumps(record))
