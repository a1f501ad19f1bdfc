"""Opens a recipe's data with a real tokenizer, and without a model."""

from galley.data.prompts import open_prompts
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.recipe import Recipe


def prompt_opener(checkpoint, **template_arguments):
    tokenizer = ChatTokenizer(SourceModel.open(str(checkpoint)), template_arguments)

    def opened(train, algorithm="grpo", *, sections=None, check=None, log=None, **keys):
        data = {"train": train if isinstance(train, list) else str(train), **keys}
        recipe = {"model": {"path": "a/b"}, "algorithm": {"name": algorithm}, "data": data}
        return open_prompts(Recipe.model_validate(recipe | (sections or {})), tokenizer, check, log)

    return opened
