"""A program for `agent.function` that writes down each request and the tokens of its reply."""

import asyncio
import json
import random
import uuid
from pathlib import Path

import openai

TOOLS = [{"type": "function", "function": {"name": "roll_die", "parameters": {}}}]


def rewrite_and_delegate(row, base_url):
    """Takes two turns, starts afresh from a summary, and asks two sub-agents at once.

    The row says whether to stream. The main agent's client is plain, and the sub-agents' async.
    """
    asked, options = [], {"base_url": base_url, "api_key": "none", "max_retries": 0}
    fields = {"model": "policy", "tools": TOOLS, "logprobs": True}

    def note(messages, completion):
        (choice,) = completion.choices
        (entry,) = choice.logprobs.content
        contents = [each["content"] for each in messages if isinstance(each, dict)]
        asked.append({"contents": contents, "token": entry.token_id, "logprob": entry.logprob})
        return choice.message

    def ask(messages):
        if not row["stream"]:
            return note(messages, completions.create(messages=messages, **fields))
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in completions.create(messages=messages, stream=True, **fields):
            state.handle_chunk(chunk)
        return note(messages, state.current_completion_snapshot)

    async def delegate(client, name):
        messages, completions = [user(f"{name}: {row['prompt']}")], client.chat.completions
        if not row["stream"]:
            return note(messages, await completions.create(messages=messages, **fields))
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        async for chunk in await completions.create(messages=messages, stream=True, **fields):
            state.handle_chunk(chunk)
        return note(messages, state.current_completion_snapshot)

    async def delegate_twice():
        async with openai.AsyncOpenAI(**options) as client:
            await asyncio.gather(delegate(client, "Ann"), delegate(client, "Bob"))

    with openai.OpenAI(**options) as client:
        completions, question = client.chat.completions, user(row["prompt"])
        reply = ask([question])
        calls = reply.tool_calls or []
        results = [{"role": "tool", "tool_call_id": call.id, "content": "4"} for call in calls]
        ask([question, reply, *(results or [user("Sure?")])])
        ask([user(f"In short: {row['prompt']}")])
    asyncio.run(delegate_twice())
    record = {"asked": asked, "reward": random.random()}
    Path(row["records"], f"{uuid.uuid4()}.json").write_text(json.dumps(record))
    return record["reward"]


def user(content):
    return {"role": "user", "content": content}
