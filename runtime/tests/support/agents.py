"""Tiny models with random weights that nevertheless call tools, and short runs with them."""

import json

from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers

import galley
from galley.family.shrink import SMALLEST_VOCABULARY
from galley.model.chatml import write_chatml_tokenizer
from support.models import save_model

FIRST_RIGGED_TOKEN = 266


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def respell(folder, texts):
    """Makes tokens of a small model decode to other texts, which are given by their ids."""
    write_chatml_tokenizer(folder, SMALLEST_VOCABULARY)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    vocabulary = {text: i for text, i in tokenizer["model"]["vocab"].items() if i not in texts}
    vocabulary |= {as_bytes(text)[0][0]: i for i, text in texts.items()}
    assert len(vocabulary) == SMALLEST_VOCABULARY, "a text is a token already"
    tokenizer["model"]["vocab"] = vocabulary
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def rig(folder, *texts):
    """Makes each text a single token of a small model, which then samples nothing else.

    With `rollout.max_new_tokens=1` each turn is one of the texts, at random. No encoding gives
    these tokens, so every turn is also a non-canonical split.
    """
    ids = list(range(FIRST_RIGGED_TOKEN, FIRST_RIGGED_TOKEN + len(texts)))
    respell(folder, dict(zip(ids, texts, strict=True)))
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            tensor[:, 0], tensor[ids, 0] = 12, 24  # one feature is constant, and acts as a bias
            tensor[ids, 1:] *= 0.1  # the texts are about equally likely
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def rigged_model(folder, *texts, **config):
    return rig(save_model(folder, **config), *texts)


def agent_recipe(model, run_dir, *overrides):
    keys = [
        f"model.path={model}",
        f"run.dir={run_dir}",
        "reward.function=hashed",
        "reward.workers=1",
        "rollout.prompts_per_step=2",
        "rollout.samples_per_prompt=4",
        "rollout.max_new_tokens=1",
        "data.max_prompt_tokens=4096",
        "data.validation=null",
        "run.steps=2",
    ]
    return galley.load_recipe("qwen3/tiny", [*keys, *overrides])


def read_samples(result):
    return list(map(json.loads, (result.run_dir / "samples.jsonl").read_text().splitlines()))
