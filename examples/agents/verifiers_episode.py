"""Plays a task of a verifiers environment, which is installed in a virtual environment of its own.

VERIFIERS_VENV=FOLDER galley train RECIPE agent.function=examples/agents/verifiers_episode.py:play

A row has `env` (verifiers' config of the environment), `task` (a position in its taskset),
`tokenizer` (the model's folder or Hub id) and `renderer` (the config of its renderer).
"""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path


def play(row, base_url):
    """Runs in Galley's environment, and starts this file in the other one."""
    programs = Path(os.environ["VERIFIERS_VENV"], "bin").absolute()
    done = subprocess.run(
        [programs / "python", __file__],
        input=json.dumps([row, base_url]),  # other users can read a command line
        env={**os.environ, "PATH": f"{programs}:{os.environ['PATH']}"},  # verifiers looks for uv
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return float(done.stdout.splitlines()[-1])


async def run_task(row, base_url):
    import verifiers.v1 as vf

    client = vf.TrainClientConfig(
        base_url=base_url,  # the default is a hosted service
        api_key_var="GALLEY_NEEDS_NO_KEY",
        renderer=row["renderer"],
        renderer_model_name=row["tokenizer"],
    )
    env = vf.load_environment(vf.resolve_env_config(row["env"]))
    task = next(iter(env.taskset.skip(row["task"])))
    async with env.serving():
        episode = await env.run_episode(task, vf.ModelContext("policy", client))
    if not episode.ok:
        sys.exit(str([error for each in (episode, *episode.traces) for error in each.errors]))
    print(sum(trace.reward for trace in episode.traces))


if __name__ == "__main__":
    asyncio.run(run_task(*json.load(sys.stdin)))
