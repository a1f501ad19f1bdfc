"""Checks that a teacher reads the policy's token ids as the policy does."""

from collections.abc import Mapping
from pathlib import Path

from galley.errors import InputError
from galley.family.discovery import published_config
from galley.family.tensors import text_config
from galley.files import read_json_object
from galley.recipe.model import Model

MAX_PADDING = 1024
"""The heads of published models with one tokenizer differ by fewer rows than this."""


def require_same_tokens(policy: Mapping[str, int], teacher: Mapping[str, int], name: str) -> None:
    theirs = {id_: token for token, id_ in teacher.items()}
    if differing := sorted(
        (id_, token) for token, id_ in policy.items() if theirs.get(id_) != token
    ):
        id_, token = differing[0]
        meaning = repr(theirs[id_]) if id_ in theirs else "nothing"
        raise _other_tokenizer(
            name,
            f"{len(differing):,} of {len(policy):,} ids differ: {id_} is {token!r} to the policy, "
            f"and {meaning} to the teacher",
        )


def check_known_tokenizers(policy: Model, teacher: Model) -> None:
    """Checks what can be known without a download. A run's start compares any two tokenizers."""
    if policy.trim or teacher.trim:
        return
    ours, theirs = (_local_vocabulary(model) for model in (policy, teacher))
    if ours and theirs:
        require_same_tokens(ours, theirs, teacher.path)
    configs = (published_config(model.path) for model in (policy, teacher))
    widths = [text_config(config)["vocab_size"] for config in configs if config]
    if widths and max(widths) - min(widths) >= MAX_PADDING:
        raise _other_tokenizer(
            teacher.path, f"It has {widths[1]:,} ids, and the policy {widths[0]:,}"
        )


def _local_vocabulary(model: Model) -> dict[str, int] | None:
    match read_json_object(Path(model.path, "tokenizer.json")):
        case {"model": {"vocab": dict(vocabulary)}, "added_tokens": list(added)}:
            return vocabulary | {token["content"]: token["id"] for token in added}
    return None


def _other_tokenizer(name: str, evidence: str) -> InputError:
    return InputError(
        f"algorithm.teacher: {name} has another tokenizer than the policy, so it cannot score the "
        f"policy's tokens. {evidence}."
    )
