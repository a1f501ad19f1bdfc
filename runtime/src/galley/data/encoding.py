"""Turns a row into the tokens that the recipe's algorithm needs."""

from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from galley.data.field_report import FieldReport
from galley.data.fields import Fields, decoded
from galley.data.layouts import Layout
from galley.data.messages import THINKING_KEYS, Messages, Turn
from galley.data.rows import Row
from galley.data.tools import AgentTools, Tool, offered_tools, row_tools, take_tools
from galley.data.turns import Conversation
from galley.errors import InputError
from galley.model.chat_template import Arguments
from galley.model.tokenizer import ChatTokenizer
from galley.packing.batch import Sample
from galley.recipe import Recipe
from galley.recipe.columns import Columns

SWITCHES = {"true": True, "false": False}
# Some data sets use a field such as `reasoning` as a setting.
THINKING_SWITCHES = {*SWITCHES, "on", "off", "yes", "no", "none", "low", "medium", "high"}


@dataclass(frozen=True)
class Prompt:
    """Holds a row in tokens, as a prompt to sample from or as samples to train on."""

    tokens: tuple[int, ...]
    question: str
    row: Row
    """The row as it is in the data, with its reference answer copied to `answer`."""
    where: str
    opens_thinking: bool = False
    """True if the template began a thinking block, which the response has yet to end."""
    samples: tuple[Sample, ...] = ()
    """The assistant's turns of a demonstration, or the chosen and the rejected answer of a pair."""
    messages: Messages = field(default_factory=list)
    """The conversation that the model is to answer, as the chat template was given it."""
    is_conversational: bool = False
    """True if the row gave its prompt as messages, not as text."""
    template_arguments: Arguments = field(default_factory=dict)
    """The row's own arguments of the chat template, with the tools that it is offered."""
    task: str = ""
    """The whole row as text, if an environment or a program makes the task from it."""
    source: str = ""
    """The name of the file, folder or dataset that the row is from."""
    index: int = 0
    """The row's place in its source, from 0."""
    set_name: str | None = None
    """The name of its validation set, if it is in a named one."""

    @property
    def task_hash(self) -> int:
        """Rows that set the model the same task have the same hash."""
        return hash((self.tokens, self.task))

    @property
    def identity(self) -> tuple[object, ...]:
        return self.task_hash, *(sample.response.tobytes() for sample in self.samples)


class RowEncoder:
    """Encodes the rows of one source, and keeps a report of the fields that it has met."""

    def __init__(
        self,
        columns: Columns,
        recipe: Recipe,
        tokenizer: ChatTokenizer,
        agent_tools: AgentTools | None = None,
    ) -> None:
        self._columns, self._tokenizer = columns, tokenizer
        self._agent, self._agent_tools = recipe.agent, agent_tools
        self._kind, self._system_prompt = recipe.algorithm.needs.data, recipe.data.system_prompt
        self.report = FieldReport(columns.ignore)

    def encode(self, row: Row, where: str) -> Prompt:
        layout = Layout(row, self._columns)
        if self._kind == "prompts":
            return self._question(row, layout, where)
        is_pair = self._kind == "preferences"
        sides = layout.preference() if is_pair else [self._demonstration(layout, where)]
        samples = [self._samples(side, layout.fields, where) for side in sides]
        if is_pair and any(len(side) > 1 for side in samples):
            raise InputError(
                "an answer has several turns, and the chat template rewrites the earlier ones. "
                "DPO needs each answer as one sequence."
            )
        self.report.add_fields(layout.fields, sides[0], where)
        return Prompt(samples[0][0].prompt, "", dict(row), where, samples=tuple(chain(*samples)))

    def _question(self, row: Row, layout: Layout, where: str) -> Prompt:
        agent = self._agent
        is_blank = agent.reads_rows and not layout.has_question
        turns, last = ([Turn("user", "")], None) if is_blank else layout.question()
        has_tool_loop = agent.is_set and not agent.function
        callable_tools = self._agent_tools(row) if self._agent_tools and has_tool_loop else None
        conversation = self._conversation(turns, layout.fields, where, callable_tools)
        text, answer = conversation.render_prompt(), layout.answer(has_last_turn=bool(last))
        renderer, left_out = self._tokenizer.renderer, conversation.left_out
        if last and answer is None:
            answer = renderer.parse_written_turn(last.content).text or None
        elif last:
            left_out.append("the assistant's last turn")
        for name in layout.fields.unused if agent.reads_rows else ():
            layout.fields.use(name, "for the agent")
        self.report.add_fields(layout.fields, turns, where)
        self.report.add_left_out(left_out, where)
        mapped = {"choices": list(layout.options.values())} if self._columns.options else {}
        return Prompt(
            self._tokenizer.encode(text),
            turns[-1].content,
            {**mapped, **row} | ({} if answer is None else {"answer": answer}),
            where,
            renderer.opens_thinking(text),
            messages=conversation.messages,
            is_conversational=layout.is_conversational,
            template_arguments=conversation.arguments,
            task=repr(row) if agent.reads_rows else "",
        )

    def _demonstration(self, layout: Layout, where: str) -> list[Turn]:
        turns, fields = layout.demonstration(), layout.fields
        for name in ("label", "kto_tag"):
            if fields.get(name) is False:
                self.report.warn_once(f"A row whose '{name}' is false is trained on", where)
        trained = [i for i, turn in enumerate(turns) if turn.role == "assistant" and turn.trained]
        if len(trained) == 1:
            turns[trained[0]] = self._with_row_thinking(turns[trained[0]], fields)
        for index in trained:
            if not ((turn := turns[index]).content.strip() or turn.thinking or turn.tool_calls):
                self.report.warn_once("An assistant's empty turn is not trained on", where)
                turns[index] = replace(turn, trained=False)
        return turns

    def _with_row_thinking(self, turn: Turn, fields: Fields) -> Turn:
        """Takes the turn's thinking from a field of its row, if the turn has none of its own."""
        thinking = fields.get(name := fields.first(THINKING_KEYS))
        if not isinstance(thinking, str) or thinking.strip().lower() in THINKING_SWITCHES:
            return turn
        own = turn.thinking or self._tokenizer.renderer.parse_written_turn(turn.content).thinking
        if own.strip() or fields.name(name) in fields.used or thinking.strip() in turn.content:
            return turn
        return replace(turn, thinking=fields.use(name, "thinking"))

    def _samples(self, turns: list[Turn], fields: Fields, where: str) -> list[Sample]:
        conversation = self._conversation(turns, fields, where)
        samples = conversation.samples()
        self.report.add_left_out(conversation.left_out, where)
        for warning in conversation.warnings:
            self.report.warn_once(warning, where)
        return samples

    def _conversation(
        self,
        turns: list[Turn],
        fields: Fields,
        where: str,
        callable_tools: list[Tool] | None = None,
    ) -> Conversation:
        arguments, tools = self._template_arguments(fields, where), row_tools(fields)
        if callable_tools is None:
            turns, tools = take_tools(turns, tools)
        else:
            tools = offered_tools(tools, callable_tools)
        if self._system_prompt and turns[0].role != "system":
            turns = [Turn("system", self._system_prompt), *turns]
        return Conversation(turns, arguments | ({"tools": tools} if tools else {}), self._tokenizer)

    def _template_arguments(self, fields: Fields, where: str) -> dict[str, Any]:
        """Returns the row's own arguments of the chat template, apart from tools."""
        given = decoded(fields.get("chat_template_kwargs")) or {}
        if not isinstance(given, dict):
            raise InputError(f"'chat_template_kwargs' must be an object, not {given!r:.80}.")
        if given:
            fields.use("chat_template_kwargs", "template arguments")
        arguments = {name: value for name, value in given.items() if value not in (None, "", [])}
        for name in self._tokenizer.renderer.template_arguments:
            if fields.get(name) is not None:
                arguments.setdefault(name, fields.use(name, "template argument"))
        arguments.pop("tools", None)
        for name in [name for name in arguments if not self._tokenizer.template.takes(name)]:
            self.report.warn_once(f"The chat template has no argument '{name}'", where)
            del arguments[name]
        # Templates test `is false`, which the text in a table's cell is not.
        return {name: SWITCHES.get(str(value).lower(), value) for name, value in arguments.items()}
