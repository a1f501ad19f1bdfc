"""Loads a model's tokenizer, with its chat template and its stop tokens."""

import re
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from transformers import AutoTokenizer

from galley.errors import InputError
from galley.family import Config
from galley.family.tool_calls import CALL_END, CALL_START, without_surrogates
from galley.files import read_json, write_json, write_text
from galley.model.chat_template import QUESTION, Arguments, ChatTemplate
from galley.model.markup import Markup, split_at_breaks
from galley.model.source import SourceModel
from galley.recipe.data import Data

MAX_TEXT_CHARACTERS = 2**22  # a million tokens or so
MAX_RESULT_CHARACTERS = MAX_TEXT_CHARACTERS // 2  # leaves room for the rest of a prompt
GENERATION_CONFIG = "generation_config.json"
TAG = re.compile(r"<.+>")


class ChatTokenizer:
    """Encodes and decodes a model's text, and knows the tokens that end its turns."""

    def __init__(
        self,
        source: SourceModel,
        template_arguments: Arguments,
        template_file: Path | None = None,
        *,
        with_tools: bool = False,
    ) -> None:
        self._tokenizer = load_tokenizer(source.folder)
        if with_tools and not template_file and self._gains_tools(source):
            template_file = source.family.tools_template
        self._source, self._replaces_template = source, template_file is not None
        if template_file:
            self._tokenizer.chat_template = read_template(template_file)
        if not self._tokenizer.chat_template:
            raise InputError(
                f"{source.folder} has no tokenizer with a chat template. For a base model, set "
                "data.chat_template to a Jinja file, such as its instruction-tuned twin's."
            )
        self.renderer = source.family.renderer
        self.template = ChatTemplate(
            self._tokenizer, str(template_file or source.folder), template_arguments, self.renderer
        )
        self._turn_end_id = self._find_turn_end()
        self.stop_ids = self._find_stop_ids()
        texts = (self.decode([token], special=True) for token in self.stop_ids)
        self.stop_tokens = set(filter(None, texts))  # a config may name ids beyond the vocabulary
        added = self._tokenizer.added_tokens_decoder.values()
        special = {
            token.content for token in added if token.special or token.content in self.stop_tokens
        }
        self.markup = Markup(special)
        # A tool's result could otherwise close its own block, or pose as a call or as thinking.
        self.result_markup = Markup(
            special | {t.content for t in added if TAG.fullmatch(t.content)}
        )

    @classmethod
    def open(cls, source: SourceModel, data: Data, *, with_tools: bool = False) -> Self:
        """Opens the model's tokenizer with the template and the arguments that a recipe gives.

        `with_tools` prefers the family's template with tools to a checkpoint's that has none.
        """
        file = Path(data.chat_template) if data.chat_template else None
        return cls(source, data.chat_template_kwargs, file, with_tools=with_tools)

    def require_tool_calls(self) -> None:
        """Raises InputError unless the template shows tools, and its calls can be parsed."""
        advice = "Set data.chat_template to a template that"
        if not self.template.takes("tools"):
            raise InputError(f"The model's chat template has no tools. {advice} has them.")
        if not self.template.call_format:
            raise InputError(
                "The model's chat template writes tool calls in a format that Galley cannot parse. "
                f"{advice} writes JSON or <function=NAME> between {CALL_START} and {CALL_END}."
            )

    def encode(self, text: str) -> tuple[int, ...]:
        _check_text(text)
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def encode_escaped(self, text: str) -> tuple[int, ...]:
        """Encodes a text in which whatever a `Markup` has escaped stays ordinary text."""
        return tuple(chain.from_iterable(map(self.encode, split_at_breaks(text))))

    def truncate(self, text: str, max_tokens: int) -> str:
        """Cuts a tool's result to at most `max_tokens`, with a note of the cut if that fits."""

        def encode(part: str) -> tuple[int, ...]:
            return self.encode_escaped(self.result_markup.escape(part))

        # A result may have megabytes, so only as much of it is encoded as could fit.
        length = min(4 * max_tokens + 4, MAX_RESULT_CHARACTERS)
        while len(tokens := encode(text[:length])) <= max_tokens:
            if length >= len(text):
                return without_surrogates(text)
            if length == MAX_RESULT_CHARACTERS:
                break
            length = min(2 * length, MAX_RESULT_CHARACTERS)
        note = "\n[the rest was cut]"
        if len(encode(note)) >= max_tokens:
            note = ""
        # Text may take more tokens once it is cut and joined to the note.
        for count in range(max_tokens - len(encode(note)), 0, -1):
            head = self.decode(tokens[:count], special=True).removesuffix("\ufffd")
            if len(encode(head + note)) <= max_tokens:
                return head + note
        return note

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns the tokens, and the range of characters that each one covers."""
        _check_text(text)
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return encoded["input_ids"], encoded["offset_mapping"]

    def decode(self, tokens: ArrayLike, *, special: bool = False) -> str:
        ids = np.asarray(tokens, np.int64)  # transformers would check a list's items one by one
        return str(self._tokenizer.decode(ids, skip_special_tokens=not special))

    def write_chat_settings(self, folder: Path, steps: int) -> None:
        """Makes an exported folder use this template, and stop where Galley's sampler stops."""
        if not (steps or self._replaces_template):  # an untrained export equals its source
            return
        if self._replaces_template:
            write_text(folder / "chat_template.jinja", self.template.text)
            for name in ("tokenizer_config.json", "chat_template.json"):
                _replace_key(folder / name, "chat_template", self.template.text)
        if self._turn_end_id not in (None, self._tokenizer.eos_token_id):
            token = self._tokenizer.convert_ids_to_tokens(self._turn_end_id)
            for name in ("tokenizer_config.json", "special_tokens_map.json"):
                _replace_key(folder / name, "eos_token", token)
        generation = self._generation_config()
        declared = _as_list(generation.get("eos_token_id"))
        if missing := sorted(self.stop_ids - {*declared}):
            stops = sorted(declared + missing, key=lambda token: token != self._turn_end_id)
            write_json(folder / GENERATION_CONFIG, {**generation, "eos_token_id": stops})

    def _gains_tools(self, source: SourceModel) -> bool:
        """Returns True if the family's template with tools differs from this one only by those."""
        file = source.family.tools_template
        if not (file and self._tokenizer.chat_template):
            return False
        own = ChatTemplate(self._tokenizer, str(source.folder), {}, source.family.renderer)
        plain = [QUESTION, {"role": "assistant", "content": "!"}, QUESTION]
        other = {"chat_template": read_template(file)}
        try:
            return not own.takes("tools") and all(
                own.render(messages) == own.render(messages, other)
                for messages in (plain, [{"role": "system", "content": "."}, *plain])
            )
        except InputError:
            return False

    def _generation_config(self) -> Config:
        """Returns generation_config.json, or else the token ids in the model's config."""
        source = self._source
        if (source.folder / GENERATION_CONFIG).exists():
            return dict(read_json(source.folder / GENERATION_CONFIG))
        keys = ("bos_token_id", "eos_token_id", "pad_token_id")
        return {key: source.text_config[key] for key in keys if key in source.text_config}

    def _find_turn_end(self) -> int | None:
        """Returns the special token with which the template ends an answer, if there is one."""
        added = self._tokenizer.added_tokens_decoder
        tokens = self.encode(self.template.end_of_turn)
        return next((token for token in tokens if token in added and added[token].special), None)

    def _find_stop_ids(self) -> frozenset[int]:
        """Returns every stop token declared anywhere, since checkpoints differ in where."""
        source, vocabulary = self._source, self._tokenizer.get_vocab()
        ids = [self._tokenizer.eos_token_id, self._turn_end_id]
        ids += map(vocabulary.get, source.family.stop_tokens)
        for config in (source.config, source.text_config, self._generation_config()):
            ids += _as_list(config.get("eos_token_id"))
        return frozenset(token for token in ids if token is not None)


def load_tokenizer(folder: Path) -> Any:
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"The tokenizer in {folder} does not load: {error}") from None


def read_template(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"data.chat_template: {file} cannot be read: {error}") from None
    if not re.search(r"\{[{%]", text) or re.match(r'\s*\{\s*"', text):
        raise InputError(f"data.chat_template: {file} must hold a Jinja template and nothing else.")
    return text


def _check_text(text: str) -> None:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(
            f"it has {len(text):,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"it holds half of a character ({text[error.start]!a}), as text does that was cut "
            "in the middle of an emoji."
        ) from None


def _replace_key(file: Path, key: str, value: str) -> None:
    if file.exists() and key in (content := read_json(file)):
        write_json(file, {**content, key: value})


def _as_list(ids: int | list[int] | None) -> list[int]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]
