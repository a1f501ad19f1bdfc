"""The least time that a step's matrix products could take on this machine."""

import torch
from transformers import AutoTokenizer

from galley.model.source import SourceModel
from galley.plan.dimensions import Dimensions
from galley.platform.rating import measured_flops
from shop import TOOLS
from workloads import Workload

PASSES = 4  # one forward pass to generate; training costs three


def peak_flops() -> float:
    """Returns the best rate of torch's default library."""
    return measured_flops(torch.nn.functional.linear, torch.float32, torch.device("cpu"))


def step_flops(
    workload: Workload,
    model: str,
    questions: list[str],
    sampled_tokens: float,
    inserted_tokens: float,
) -> float:
    """Each distinct prefix of a step counts once, and the head only where a token is sampled."""
    source, tokenizer = SourceModel.open(model), AutoTokenizer.from_pretrained(model)
    sizes = Dimensions.of(source.family, source.text_config)
    chats, tools = workload.chats(questions), list(TOOLS) if workload.has_tools else None
    rows = tokenizer.apply_chat_template(chats, tools, add_generation_prompt=True)["input_ids"]
    steps = len(questions) // workload.prompts
    prefixes = {
        (number * steps // len(rows), *row[: end + 1])
        for number, row in enumerate(rows)
        for end in range(len(row))
    }
    tokens = len(prefixes) / steps + sampled_tokens + inserted_tokens
    return PASSES * 2 * (sizes.active_weights * tokens + sizes.embedding * sampled_tokens)
