"""Turns one row into the tokens that the recipe's algorithm needs."""

from dataclasses import dataclass, field

from galley.data.layouts import Layout, Messages, with_system
from galley.data.rows import Row
from galley.data.turns import assistant_turns, last_turn
from galley.model.tokenizer import ChatTokenizer
from galley.packing.batch import Sample
from galley.recipe import Recipe
from galley.recipe.columns import Columns


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    question: str
    row: Row
    """As in the data, with the reference answer under `answer` wherever it stood."""
    where: str
    opens_thinking: bool = False
    """The template left `<think>` open, so an answer is reasoning until it closes it."""
    samples: tuple[Sample, ...] = ()
    """For SFT the assistant's turns; for DPO the chosen and the rejected answer."""
    messages: Messages = field(default_factory=list)
    """The conversation that the model is to answer, as the chat template was given it."""

    @property
    def identity(self) -> tuple[object, ...]:
        return self.tokens, *(sample.response.tobytes() for sample in self.samples)


def encode_row(
    row: Row, where: str, columns: Columns, recipe: Recipe, tokenizer: ChatTokenizer
) -> Prompt:
    layout, system = Layout(row, columns), recipe.data.system_prompt
    if recipe.algorithm.name == "sft":
        samples = assistant_turns(with_system(layout.demonstration(), system), tokenizer)
    elif recipe.algorithm.name == "dpo":
        samples = [last_turn(with_system(side, system), tokenizer) for side in layout.preference()]
    else:
        messages, answer = layout.question()
        messages = with_system(messages, system)
        text = tokenizer.render(messages)
        row = row if answer is None else {**row, "answer": answer}
        thinks = tokenizer.renderer.opens_thinking(text)
        question = messages[-1]["content"]
        return Prompt(tokenizer.encode(text), question, row, where, thinks, messages=messages)
    return Prompt(samples[0].prompt, "", row, where, samples=tuple(samples))
