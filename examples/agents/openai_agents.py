"""Two agents of the `openai-agents` framework: a player with a die, and a checker.

galley train RECIPE agent.function=examples/agents/openai_agents.py:play
"""

import random

import agents
from openai import AsyncOpenAI

agents.set_tracing_disabled(True)  # or it sends each episode to OpenAI


@agents.function_tool
def roll_die(sides: int = 6) -> int:
    """Rolls a die."""
    return random.randint(1, sides)


async def play(row, base_url):
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        # Unless it is told to, the framework does not give the model its own thinking back.
        model = agents.OpenAIChatCompletionsModel(
            "policy", client, should_replay_reasoning_content=lambda _: True
        )
        player = agents.Agent("Player", instructions="Use the die.", model=model, tools=[roll_die])
        checker = agents.Agent("Checker", instructions="Correct this answer.", model=model)
        try:
            draft = await agents.Runner.run(player, row["prompt"], max_turns=3)
            await agents.Runner.run(checker, f"{row['prompt']}\n{draft.final_output}")
        except (agents.MaxTurnsExceeded, agents.ModelBehaviorError):
            return 0.0  # an exception would leave the episode unscored, and teach nothing
    return None  # the recipe's reward scores the checker's reply
