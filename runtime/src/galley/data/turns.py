"""Renders a conversation with the chat template, and finds the tokens of the turns to train on."""

import re
from dataclasses import dataclass, replace

import numpy as np

from galley.data.messages import Message, Turn
from galley.errors import InputError
from galley.family.renderer import Reply
from galley.model.chat_template import MARK, Arguments
from galley.model.tokenizer import ChatTokenizer
from galley.packing.batch import Sample

# A template may pair a tool's result with its call by their order, and show none of these.
BOOKKEEPING = {"id", "tool_call_id", "call_id", "type", "status"}
TAGGED = re.compile(r"\s*<(\w+)>(.*)</\1>", re.DOTALL)


@dataclass(frozen=True)
class _Rendering:
    text: str
    trained: tuple[range, ...]
    """The places in `text` of the characters that the model is to write."""


class Conversation:
    """A row's turns under a chat template that is known to show each of them."""

    def __init__(self, turns: list[Turn], arguments: Arguments, tokenizer: ChatTokenizer) -> None:
        self.arguments, self._tokenizer = arguments, tokenizer
        self._template, self._renderer = tokenizer.template, tokenizer.renderer
        self._turns = [self._with_thinking_apart(self._unwrapped(turn)) for turn in turns]
        self.messages = [self._as_message(turn) for turn in self._turns]
        self.warnings: list[str] = []
        self.left_out: list[str] = []
        """The keys of messages that the template does not show."""
        self._check_that_all_is_shown()

    def render_prompt(self) -> str:
        return self._template.render(self.messages, self.arguments)

    def samples(self) -> list[Sample]:
        """Returns one sample, or several if the template rewrites a turn once another follows."""
        renderings: list[_Rendering] = []
        for index in self._trained_indices():
            rendering = self._render_up_to(index)
            if renderings and rendering.text.startswith(renderings[-1].text):
                rendering = replace(rendering, trained=renderings.pop().trained + rendering.trained)
            renderings.append(rendering)
        if not renderings:
            raise InputError("the conversation has no assistant turn to learn from.")
        return [self._tokenize(rendering) for rendering in renderings]

    def _trained_indices(self) -> list[int]:
        roles = [turn.role for turn in self._turns]
        indices = [
            i for i, turn in enumerate(self._turns) if roles[i] == "assistant" and turn.trained
        ]
        # Templates cannot end a conversation before its first question.
        first = roles.index("user") if "user" in roles else 0
        if indices and indices[0] <= first:
            self.warnings.append("An assistant's turn before the user's first is not trained on")
        return [index for index in indices if index > first]

    def _unwrapped(self, turn: Turn) -> Turn:
        """Takes off what the template would write a second time: a stop token, a result's tags."""
        text = turn.content.rstrip()
        if turn.role == "assistant":
            for stop in self._tokenizer.stop_tokens:
                if text.endswith(stop):
                    return self._unwrapped(replace(turn, content=text.removesuffix(stop)))
        tagged = TAGGED.fullmatch(text) if turn.role == "tool" else None
        if tagged and self._template.wraps_results_in(tagged[1]):
            return replace(turn, content=tagged[2].strip("\n"))
        return turn

    def _with_thinking_apart(self, turn: Turn) -> Turn:
        if turn.role != "assistant":
            return turn
        reply = self._renderer.parse_written_turn(turn.content)
        if turn.thinking and reply.thinking.strip() not in ("", turn.thinking.strip()):
            raise InputError("an assistant's turn has thinking in its text, and other in a field.")
        if not self._template.has_thinking_field and not turn.thinking:
            return turn  # the template shows it as it was written
        if reply.is_still_thinking:
            raise InputError(
                f"an assistant's turn has no {self._renderer.thinking_end}, and so no answer."
            )
        return replace(turn, thinking=turn.thinking or reply.thinking, content=reply.text)

    def _as_message(self, turn: Turn) -> Message:
        renderer = self._renderer
        message: Message = {"role": turn.role, "content": turn.content}
        message |= {key: value for key, value in turn.extra.items() if key not in message}
        if turn.tool_calls:
            message["tool_calls"] = list(turn.tool_calls)
        if turn.thinking and not self._template.has_thinking_field:
            message["content"] = renderer.write_turn(Reply(turn.thinking, turn.content))
        # Without the field, some templates would cut the text at a tag that it only mentions.
        elif turn.thinking or (turn.role == "assistant" and renderer.thinking_end in turn.content):
            message[renderer.thinking_field] = turn.thinking
        return message

    def _check_that_all_is_shown(self) -> None:
        advice = "data.chat_template names another template."
        for index, key in self._template.hidden_parts(self.messages, self.arguments):
            role = self._turns[index].role
            if key == "tools":
                raise InputError(
                    f"the chat template would not show its 'tools'. {advice} "
                    "data.columns.ignore=[tools] trains without them."
                )
            if key in ("content", "tool_calls"):
                what = "the tool calls of " * (key == "tool_calls")
                raise InputError(
                    f"the chat template would not show {what}turn {index + 1}, whose role is "
                    f"'{role}'. {advice}"
                )
            if key not in BOOKKEEPING and role != "tool":
                self.left_out.append(f"a turn's {key}")

    def _render_up_to(self, index: int) -> _Rendering:
        """Renders the conversation with this assistant's turn as the last, up to its stop token."""
        prompt = self._template.render(self.messages[:index], self.arguments)
        text = self._template.render(self.messages[: index + 1], self.arguments, open_answer=False)
        if not text.startswith(prompt):
            prompt, text = self._align(index, prompt, text)
        answer = text[len(prompt) :]
        stops = [answer.rfind(s) + len(s) for s in self._tokenizer.stop_tokens if s in answer]
        if not stops:
            raise InputError(
                "the chat template does not show this answer with a stop token after it."
            )
        turn = self._turns[index]
        thinking = turn.thinking or self._renderer.parse_written_turn(turn.content).thinking
        if thinking.strip() not in answer:
            raise InputError(f"the chat template would not show the thinking of turn {index + 1}.")
        end = len(prompt) + max(stops)
        return _Rendering(text[:end], (range(len(prompt), end),))

    def _align(self, index: int, prompt: str, text: str) -> tuple[str, str]:
        """Returns a prompt and a text that begins with it, where the template's two differ.

        A template opens an answer with a header and perhaps a thinking block, open or empty. It
        may show a finished answer with another block or with none, and earlier turns differently.
        """
        renderer, earlier = self._renderer, self.messages[:index]
        history = self._template.render(earlier, self.arguments, open_answer=False)
        opening = prompt.removeprefix(history)
        header = opening.partition(renderer.thinking_start)[0]
        marked = [*earlier, {"role": "assistant", "content": MARK}]
        before = self._template.render(marked, self.arguments, open_answer=False)
        before = before.rpartition(MARK)[0]
        history, found, _ = before.rpartition(header) if header else (before, "-", "")
        if not found or not text.startswith(history + header):
            raise InputError("the chat template opens an answer unlike it shows a finished one.")
        if text.startswith(history + opening):
            return history + opening, text
        answer = text[len(history + header) :]
        if answer.lstrip().startswith(renderer.thinking_start):
            if not renderer.opens_thinking(opening):
                self.warnings.append("Thinking is turned off, but a row's thinking is trained on")
            return history + header, text
        closing = f"{renderer.thinking_end}\n\n" * renderer.opens_thinking(opening)
        closing *= renderer.thinking_end not in answer
        return history + opening, history + opening + closing + answer

    def _tokenize(self, rendering: _Rendering) -> Sample:
        """Encodes the text in one piece, since a token may span the end of the prompt."""
        tokens, offsets = self._tokenizer.encode_with_offsets(rendering.text)
        starts, ends = np.array(offsets).T
        mask = np.zeros(len(tokens), bool)
        for span in rendering.trained:
            # Some tokenizers give white space an empty range.
            mask |= ((ends > span.start) | (starts >= span.start)) & (starts < span.stop)
        first = int(mask.argmax())
        return Sample(
            prompt=tuple(tokens[:first]), response=np.array(tokens[first:]), loss_mask=mask[first:]
        )
