"""Runs a command as a job of a Ray cluster, and follows it."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from ray.exceptions import RayError
from ray.job_submission import JobStatus, JobSubmissionClient

from galley.environment import environment
from galley.errors import InputError, RunError

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
POLL_SECONDS = 1.0


def run_job(
    address: str | None,
    name: str,
    command: str,
    files: Mapping[str, str],
    variables: Mapping[str, str],
    show: Callable[[str], None],
) -> int:
    """Ray puts `files` on every node that needs them. Returns the command's exit status."""
    logging.getLogger("ray").setLevel(logging.WARNING)
    client, job = _connect(address), f"{name}-{uuid4().hex[:6]}"
    with TemporaryDirectory(prefix="galley-") as folder:
        for path, text in files.items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_text(text, encoding="utf-8")
        runtime = {"working_dir": folder, "env_vars": {**variables, "PYTHONUNBUFFERED": "1"}}
        client.submit_job(entrypoint=command, submission_id=job, runtime_env=runtime)
    leftover = (
        f"It may still run: 'ray job logs -f {job}' follows it, 'ray job stop {job}' ends it."
    )
    show(f"Submitted {job}.\n")
    try:
        asyncio.run(_follow(client, job, show))
        while not (info := client.get_job_info(job)).status.is_terminal():
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        show(f"\nNo longer following the job. {leftover}\n")
        raise
    except (OSError, RuntimeError) as error:
        raise RunError(f"The connection to the cluster was lost: {error}\n{leftover}") from None
    reason = "" if info.status == JobStatus.SUCCEEDED else (info.message or "").partition("\n")[0]
    show(f"{job} {info.status.value.lower()}. {reason.partition(', last available')[0]}\n")
    return 0 if info.status == JobStatus.SUCCEEDED else 2 if info.driver_exit_code == 2 else 1


def _connect(address: str | None) -> JobSubmissionClient:
    named = (os.environ.get(name, "") for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"))
    address = address or next((url for url in named if url.startswith("http")), DEFAULT_ADDRESS)
    address = address if "://" in address else f"http://{address}"
    try:
        with environment({"RAY_API_SERVER_ADDRESS": address}):  # Ray puts this before its argument
            return JobSubmissionClient(address)
    except (OSError, RuntimeError, ValueError, RayError) as error:
        raise InputError(
            f"No Ray Jobs API answers at {address}. Give the dashboard's URL as "
            f"--address. ({error})"
        ) from None


async def _follow(client: JobSubmissionClient, job: str, show: Callable[[str], None]) -> None:
    async for text in client.tail_job_logs(job):
        show(text)
