"""A tool that runs the model's Python in a SandboxFusion service, and never on this machine.

SANDBOX_URL=http://sandbox:8080 galley train RECIPE 'agent.tools=[examples/sandbox.py:run_python]'
"""

import os

import aiohttp

SANDBOX_URL = os.environ["SANDBOX_URL"]


async def run_python(code: str) -> str:
    """Runs a Python program, and returns what it prints.

    Args:
        code: The whole program.
    """
    job = {"code": code, "language": "python", "run_timeout": 10}
    async with aiohttp.request("POST", f"{SANDBOX_URL}/run_code", json=job) as reply:
        reply.raise_for_status()
        result = (await reply.json())["run_result"]
    if result["status"] != "Finished":
        raise RuntimeError(result["status"])
    return result["stdout"] + result["stderr"]
