"""Downloads from the Hugging Face Hub into its client's cache."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from galley.credentials import redacted
from galley.errors import InputError

RepoType = Literal["model", "dataset"]

COMMIT = re.compile("[0-9a-f]{40}")


def snapshot(name: str, repo_type: RepoType, revision: str | None, patterns: Sequence[str]) -> Path:
    """Returns the cache's folder for a revision, with the top-level files that match."""
    from huggingface_hub import snapshot_download

    with explaining_hub_errors(name, repo_type, revision):
        folder = snapshot_download(
            name,
            repo_type=repo_type,
            revision=revision,
            allow_patterns=list(patterns),
            ignore_patterns="*/*",
        )
    return Path(folder)


def resolve_commit(name: str, repo_type: RepoType, revision: str | None) -> str:
    """Returns the commit that a revision names now or, offline, when the cache last saw it."""
    from huggingface_hub import hf_hub_download

    if revision and COMMIT.fullmatch(revision):
        return revision
    # datasets downloads README.md first and transformers config.json, so a cache that either of
    # them filled resolves offline.
    if repo_type == "dataset":
        # Unlike hf_hub_download, a snapshot also works for a dataset that has no README.md.
        return snapshot(name, repo_type, revision, ["README.md"]).name
    # A snapshot takes its commit from the Hub's API, where a mirror may give a stale one.
    with explaining_hub_errors(name, repo_type, revision):
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name


@contextmanager
def explaining_hub_errors(name: str, repo_type: RepoType, revision: str | None) -> Iterator[None]:
    """Turns whatever the Hub's clients raise into an InputError with their whole message.

    It also removes credentials from all that huggingface_hub logs from then on.
    """
    from huggingface_hub.utils.logging import get_logger

    # The client warns of each retry with its URL, where HF_ENDPOINT may hold a password.
    for handler in get_logger().handlers:
        handler.addFilter(_redact)
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the clients' errors share no base class
        reason = str(error).strip()
        # A refused download is reported as a miss in the cache, with the refusal as its cause.
        if (cause := str(error.__cause__ or "").strip()) not in reason:
            reason += f"\n{cause}"
        named = f"'{name}' at the revision {revision}" if revision else f"'{name}'"
        if repo_type == "model":
            raise InputError(
                f"The model {named} is not a folder here, and the Hugging Face Hub did not supply "
                f"it: {reason}\nCheck the name, the network and HF_TOKEN, or name a local folder."
            ) from None
        raise InputError(
            f"The Hugging Face Hub did not supply the dataset {named}: {reason}\n"
            "Write owner/name[:config][@split], check the network and HF_TOKEN, or name a file."
        ) from None


def _redact(record: logging.LogRecord) -> bool:
    record.msg, record.args = redacted(record.getMessage()), None
    return True
