"""A tool loop on the `openai` client. The recipe's reward scores its last reply.

galley train RECIPE agent.function=examples/agents/openai_client.py:play
"""

import json
import random

from openai import AsyncOpenAI, BadRequestError

PARAMETERS = {"type": "object", "properties": {"sides": {"type": "integer"}}}
DIE = {"name": "roll_die", "description": "Rolls a die.", "parameters": PARAMETERS}


def roll_die(sides=6):
    return random.randint(1, sides)


def run_tool(function):
    """The model may ask for anything, so a failure is a result that it can learn from."""
    try:
        return str({"roll_die": roll_die}[function.name](**json.loads(function.arguments)))
    except Exception as error:
        return f"Error: {error!r}"


async def play(row, base_url):
    messages = [{"role": "user", "content": row["prompt"]}]
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        while True:
            try:
                completion = await client.chat.completions.create(
                    model="policy", messages=messages, tools=[{"type": "function", "function": DIE}]
                )
            except BadRequestError as error:
                if error.code == "context_length_exceeded":  # the episode has reached a limit
                    return
                raise
            messages.append(reply := completion.choices[0].message)
            if not reply.tool_calls:
                return
            for call in reply.tool_calls:
                result = run_tool(call.function)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
