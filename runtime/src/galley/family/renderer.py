"""How a model family writes its turns: the one place that knows how thinking is marked."""

from dataclasses import dataclass

from galley.family.tool_calls import (
    CallFormat,
    ToolCall,
    parse_json_call,
    parse_xml_call,
    split_calls,
)


@dataclass(frozen=True)
class Reply:
    """An assistant's turn, with its thinking apart from what it says."""

    thinking: str
    text: str
    is_still_thinking: bool = False
    """True if the thinking never ended, so that the turn holds no answer."""


@dataclass(frozen=True, kw_only=True)
class Renderer:
    """Holds a family's conventions for turns. The checkpoint's chat template lays them out."""

    thinking_start: str = "<think>"
    thinking_end: str = "</think>"
    thinking_field: str = "reasoning_content"
    """The key of a message under which the family's templates expect its thinking."""
    template_arguments: tuple[str, ...] = ()
    """Arguments of the family's templates that a row may also give as fields of its own."""

    def opens_thinking(self, prompt: str) -> bool:
        """Returns True if a rendered prompt ends inside a thinking block."""
        return prompt.rstrip().endswith(self.thinking_start)

    def parse_reply(self, response: str, *, opens_thinking: bool = False) -> Reply:
        """Splits a sampled response. `opens_thinking` is true if its prompt began the thinking."""
        thinking, end, rest = response.rpartition(self.thinking_end)
        if not end and (opens_thinking or self.thinking_start in response):
            return Reply(response.replace(self.thinking_start, "", 1), "", is_still_thinking=True)
        text = rest.partition(self.thinking_start)[0]
        return Reply(thinking.replace(self.thinking_start, "", 1), text)

    def split_thinking(self, response: str, *, opens_thinking: bool) -> Reply | None:
        """Splits off the thinking block with which a response begins, if it begins with one.

        Unlike `parse_reply`, it discards no text: any later tag is part of what the turn says.
        """
        if not (opens_thinking or response.lstrip().startswith(self.thinking_start)):
            return None
        inside = response.lstrip().removeprefix(self.thinking_start)
        thinking, end, text = inside.partition(self.thinking_end)
        return Reply(thinking, text, is_still_thinking=not end)

    def find_call_format(self, rendering: str, call: ToolCall) -> CallFormat | None:
        """Returns the format that reads `call` back from a chat template's rendering of it."""
        formats = (parse_json_call, parse_xml_call)
        return next((each for each in formats if call in split_calls(rendering, each, ())[1]), None)

    def parse_written_turn(self, content: str) -> Reply:
        """Splits a turn of the data. Unlike `parse_reply`, it discards no text.

        Only a block at the start is thinking, and it may lack the tag that its prompt supplied.
        """
        is_opened = content.lstrip().startswith(self.thinking_start)
        inside = content.lstrip().removeprefix(self.thinking_start) if is_opened else content
        thinking, end, text = inside.partition(self.thinking_end)
        is_in_sentence = thinking.endswith((" ", "`", "'", '"')) and not text.startswith("\n")
        if end and (is_opened or not (is_in_sentence or self.thinking_start in thinking)):
            return Reply(thinking.strip("\n"), text.lstrip("\n"))
        return Reply(thinking, "", is_still_thinking=True) if is_opened else Reply("", content)

    def write_turn(self, reply: Reply) -> str:
        """Returns a turn with its thinking inline, for a template that has no field for it."""
        return f"{self.thinking_start}\n{reply.thinking}\n{self.thinking_end}\n\n{reply.text}"
