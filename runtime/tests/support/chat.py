"""Small tokenizers under Qwen's real chat templates, and rows as those show them."""

import json
from importlib.metadata import distribution
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from galley.data.encoding import RowEncoder
from galley.model.chatml import TEMPLATE
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.recipe import Recipe

QWEN = {
    "qwen3": ("qwen3.jinja", "Qwen3ForCausalLM"),
    "qwen3.5": ("qwen3_5_think.jinja", "Qwen3_5ForCausalLM"),
    "qwen3.5-small": ("qwen3_5_nothink.jinja", "Qwen3_5ForCausalLM"),
    "qwen3.6": ("qwen3_6.jinja", "Qwen3_5ForCausalLM"),
    "qwen3.8": ("qwen3_8.jinja", "Qwen3_5ForCausalLM"),
}


def real_template(file):
    return Path(distribution("trl").locate_file(f"trl/chat_templates/{file}"))


def write_tokenizer(folder, template):
    """Like Qwen's, it has one token for two line breaks, which can span the end of a prompt."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        show_progress=False,
    )
    core.train_from_iterator(["\n\n", "user assistant system tool call"] * 9, trainer)
    core.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    core.add_tokens(["<tool_response>", "</tool_response>"])
    pictures = ("vision_start", "vision_end", "image_pad", "video_pad")
    core.add_special_tokens([f"<|{name}|>" for name in pictures])
    file, architecture = QWEN.get(template, (template, "Qwen3ForCausalLM"))
    text = real_template(file).read_text() if file.endswith(".jinja") else template
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        chat_template=TEMPLATE if template == "chatml" else text,
    )
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    return tokenizer


class Chat:
    """Encodes rows under one template. `reference` is transformers' own tokenizer."""

    def __init__(self, folder, template):
        self.folder, self.reference = folder, write_tokenizer(folder, template)

    def encoder(self, algorithm="sft", **data):
        keys = {"model": {"path": "a/b"}, "algorithm": {"name": algorithm}}
        recipe = Recipe.model_validate(keys | {"data": {"train": "addition", **data}})
        tokenizer = ChatTokenizer.open(SourceModel(self.folder), recipe.data)
        return RowEncoder(recipe.data.columns, recipe, tokenizer)

    def encode(self, row, algorithm="sft", **data):
        return self.encoder(algorithm, **data).encode(row, "row 1")

    def show(self, row, algorithm="sft", **data):
        """Returns the row's samples, or its prompt, with the trained text in square brackets."""
        prompt, decode = self.encode(row, algorithm, **data), self.reference.decode
        shown = [] if prompt.samples else [decode(prompt.tokens)]
        for sample in prompt.samples:
            runs = [(trained, decode(tokens)) for trained, tokens in trained_runs(sample)]
            shown.append("".join(f"[{text}]" if trained else text for trained, text in runs))
        return " | ".join(shown).replace("<|im_start|>", "").replace("<|im_end|>", "$")


def trained_runs(sample):
    tokens = [*sample.prompt, *sample.response.tolist()]
    mask = [False] * len(sample.prompt) + sample.loss_mask.tolist()
    runs = groupby(zip(tokens, mask, strict=True), lambda pair: pair[1])
    return [(trained, [token for token, _ in run]) for trained, run in runs]


def chat(*turns):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
