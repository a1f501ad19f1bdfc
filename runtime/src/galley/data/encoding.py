"""Turns a row into the tokens that the recipe's algorithm needs."""

from dataclasses import dataclass, field
from typing import Any

from galley.data.field_report import FieldReport
from galley.data.fields import Fields, decoded
from galley.data.layouts import Layout
from galley.data.messages import Messages, Turn, read_tools
from galley.data.rows import Row
from galley.data.turns import Conversation
from galley.errors import InputError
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
    """True if the template began a thinking block, which the response has yet to end."""
    samples: tuple[Sample, ...] = ()
    """For SFT the assistant's turns; for DPO the chosen and the rejected answer."""
    messages: Messages = field(default_factory=list)
    """The conversation that the model is to answer, as the chat template was given it."""
    is_conversational: bool = False
    """True if the row gave its prompt as messages, not as text."""

    @property
    def identity(self) -> tuple[object, ...]:
        return self.tokens, *(sample.response.tobytes() for sample in self.samples)


class RowEncoder:
    """Encodes the rows of one source, and keeps a report of the fields that it has met."""

    def __init__(self, columns: Columns, recipe: Recipe, tokenizer: ChatTokenizer) -> None:
        self._columns, self._tokenizer = columns, tokenizer
        self._algorithm, self._system_prompt = recipe.algorithm.name, recipe.data.system_prompt
        self.report = FieldReport(columns.ignore)

    def encode(self, row: Row, where: str) -> Prompt:
        layout = Layout(row, self._columns)
        arguments = self._template_arguments(layout.fields, where)
        if self._algorithm == "sft":
            samples = self._samples(layout.demonstration(), arguments, where)
        elif self._algorithm == "dpo":
            sides = [self._samples(side, arguments, where) for side in layout.preference()]
            if any(len(side) > 1 for side in sides):
                raise InputError(
                    "an answer has several turns, and the chat template rewrites the earlier ones. "
                    "DPO needs each answer as one sequence."
                )
            samples = [side[0] for side in sides]
        else:
            return self._question(row, layout, arguments, where)
        self.report.add_fields(layout.fields, where)
        return Prompt(samples[0].prompt, "", dict(row), where, samples=tuple(samples))

    def _question(self, row: Row, layout: Layout, arguments: dict[str, Any], where: str) -> Prompt:
        turns, last = layout.question()
        conversation, renderer = self._conversation(turns, arguments), self._tokenizer.renderer
        text, answer = conversation.render_prompt(), layout.answer(has_last_turn=bool(last))
        if last and answer is None:
            answer = renderer.parse_written_turn(last.content).text
        elif last:
            conversation.left_out.append("the assistant's last turn")
        self.report.add_fields(layout.fields, where)
        self.report.add_left_out(conversation.left_out, where)
        return Prompt(
            self._tokenizer.encode(text),
            turns[-1].content,
            dict(row) if answer is None else {**row, "answer": answer},
            where,
            renderer.opens_thinking(text),
            messages=conversation.messages,
            is_conversational=layout.is_conversational,
        )

    def _samples(self, turns: list[Turn], arguments: dict[str, Any], where: str) -> list[Sample]:
        conversation = self._conversation(turns, arguments)
        samples = conversation.samples()
        self.report.add_left_out(conversation.left_out, where)
        for warning in conversation.warnings:
            self.report.warn_once(warning, where)
        return samples

    def _conversation(self, turns: list[Turn], arguments: dict[str, Any]) -> Conversation:
        if self._system_prompt and turns[0].role != "system":
            turns = [Turn("system", self._system_prompt), *turns]
        return Conversation(turns, arguments, self._tokenizer)

    def _template_arguments(self, fields: Fields, where: str) -> dict[str, Any]:
        """Returns the row's tools, and its own arguments of the chat template."""
        given = decoded(fields.get("chat_template_kwargs")) or {}
        if not isinstance(given, dict):
            raise InputError(f"'chat_template_kwargs' must be an object, not {given!r:.80}.")
        if given:
            fields.use("chat_template_kwargs", "template arguments")
        arguments = {name: value for name, value in given.items() if value not in (None, "", [])}
        for name in self._tokenizer.renderer.template_arguments:
            if fields.get(name) is not None:
                arguments.setdefault(name, fields.use(name, "template argument"))
        tools = arguments.pop("tools", None)
        for name in [name for name in arguments if not self._tokenizer.template.takes(name)]:
            self.report.warn_once(f"The chat template has no argument '{name}'", where)
            del arguments[name]
        # A template would take the text "false", which is all that a table's cell can hold, as on.
        switches = {"true": True, "false": False}
        arguments = {n: switches.get(str(value).lower(), value) for n, value in arguments.items()}
        tools = _row_tools(fields) or read_tools(tools or [])
        return arguments | ({"tools": tools} if tools else {})


def _row_tools(fields: Fields) -> list[dict[str, Any]]:
    if fields.first(["tools"]):
        return read_tools(fields.use("tools", "tools"))
    functions = decoded(fields.get("functions"))  # OpenAI's older form, if it holds schemas
    if isinstance(functions, list) and all(isinstance(f, dict) and "name" in f for f in functions):
        fields.use("functions", "tools")
        return read_tools([{"type": "function", "function": function} for function in functions])
    return []
