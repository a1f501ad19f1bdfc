"""Loads a model's tokenizer, with its chat template and its stop tokens."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from transformers import AutoTokenizer

from galley.errors import InputError
from galley.family import Config
from galley.files import read_json, write_json, write_text
from galley.model.chat_template import Arguments, ChatTemplate
from galley.model.source import SourceModel
from galley.recipe.data import Data

MAX_TEXT_CHARACTERS = 2**22  # a million tokens or so
GENERATION_CONFIG = "generation_config.json"


class ChatTokenizer:
    """Encodes and decodes a model's text, and knows the tokens that end its turns."""

    def __init__(
        self, source: SourceModel, template_arguments: Arguments, template_file: Path | None = None
    ) -> None:
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                source.folder, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise InputError(f"The tokenizer in {source.folder} does not load: {error}") from None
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

    @classmethod
    def open(cls, source: SourceModel, data: Data) -> Self:
        """Opens the model's tokenizer with the template and the arguments that a recipe gives."""
        file = Path(data.chat_template) if data.chat_template else None
        return cls(source, data.chat_template_kwargs, file)

    def encode(self, text: str) -> tuple[int, ...]:
        _check_text(text)
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns the tokens, and the range of characters that each one covers."""
        _check_text(text)
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return encoded["input_ids"], encoded["offset_mapping"]

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=not special))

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
