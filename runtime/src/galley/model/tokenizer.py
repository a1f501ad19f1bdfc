"""A model's tokenizer, chat template and stop tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from galley.errors import InputError
from galley.files import read_json
from galley.model.source import SourceModel

Messages = Sequence[Mapping[str, Any]]
LONGEST_TEXT = 2**22  # a million tokens or so


class ChatTokenizer:
    def __init__(self, source: SourceModel, template_arguments: Mapping[str, Any]) -> None:
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                source.folder, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise InputError(f"The tokenizer in {source.folder} does not load: {error}") from None
        if not self._tokenizer.chat_template:
            raise InputError(
                f"{source.folder} has no tokenizer with a chat template. Use an instruction-tuned "
                "model, or put tokenizer.json and chat_template.jinja in the folder."
            )
        self._template_arguments = template_arguments
        template = self._tokenizer.get_chat_template()
        for name in template_arguments:
            if name not in template:
                raise InputError(
                    f"data.chat_template_kwargs.{name} would do nothing: the chat template in "
                    f"{source.folder} does not use it."
                )
        self.renderer = source.family.renderer
        self.stop_ids = self._find_stop_ids(source)

    def render(self, messages: Messages, *, open_answer: bool = True) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=open_answer,
                **self._template_arguments,
            )
        except TemplateError as error:
            raise InputError(f"the chat template refuses it: {error}") from None
        return text

    def encode(self, text: str) -> tuple[int, ...]:
        if len(text) > LONGEST_TEXT:
            raise InputError(f"it has {len(text):,} characters, and the limit is {LONGEST_TEXT:,}.")
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))

    def _find_stop_ids(self, source: SourceModel) -> frozenset[int]:
        """Checkpoints disagree on where the end of a turn is declared, so every place counts."""
        configs = [source.config, source.text_config]
        if (generation := source.folder / "generation_config.json").exists():
            configs.append(read_json(generation))
        vocabulary = self._tokenizer.get_vocab()
        ids = [self._tokenizer.eos_token_id, *map(vocabulary.get, source.family.stop_tokens)]
        for declared in (config.get("eos_token_id") for config in configs):
            ids += declared if isinstance(declared, list) else [declared]
        return frozenset(token for token in ids if token is not None)
