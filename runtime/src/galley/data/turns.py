"""Token ids for the assistant's turns of a conversation."""

import numpy as np

from galley.data.layouts import Messages
from galley.errors import InputError
from galley.model.tokenizer import ChatTokenizer
from galley.packing.batch import Sample

MARK = "\N{OBJECT REPLACEMENT CHARACTER}"


def last_turn(messages: Messages, tokenizer: ChatTokenizer) -> Sample:
    """The prompt is as a sampler would see it, and the response ends with its stop token."""
    prompt = tokenizer.render(messages[:-1])
    whole = tokenizer.render(messages, open_answer=False)
    start = len(prompt)
    if not whole.startswith(prompt):  # it opens an answer unlike how it shows a finished one
        marked = [*messages[:-1], {**messages[-1], "content": MARK}]
        start = tokenizer.render(marked, open_answer=False).rfind(MARK)
    tokens = tokenizer.encode(whole[start:]) if start >= 0 else ()
    stops = [index for index, token in enumerate(tokens) if token in tokenizer.stop_ids]
    if not stops:
        raise InputError("the chat template does not show this answer with a stop token after it.")
    response = np.array(tokens[: stops[-1] + 1])
    return Sample(
        prompt=tokenizer.encode(prompt), response=response, loss_mask=np.ones(len(response), bool)
    )


def assistant_turns(messages: Messages, tokenizer: ChatTokenizer) -> list[Sample]:
    """Turns share a sample while earlier tokens stay a prefix, as they do unless the template
    drops earlier reasoning.
    """
    samples: list[Sample] = []
    for end in (
        i + 1 for i, message in enumerate(messages) if i and message["role"] == "assistant"
    ):
        turn = last_turn(messages[:end], tokenizer)
        so_far = (*samples[-1].prompt, *samples[-1].response.tolist()) if samples else None
        if so_far and turn.prompt[: len(so_far)] == so_far:
            earlier, between = samples.pop(), np.array(turn.prompt[len(so_far) :], dtype=np.int64)
            turn = Sample(
                prompt=earlier.prompt,
                response=np.concatenate([earlier.response, between, turn.response]),
                loss_mask=np.concatenate(
                    [earlier.loss_mask, np.zeros(len(between), bool), turn.loss_mask]
                ),
            )
        samples.append(turn)
    if not samples:
        raise InputError("the conversation has no assistant turn to learn from.")
    return samples
