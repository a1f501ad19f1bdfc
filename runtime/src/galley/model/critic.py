"""Describes a critic: a model whose head gives one value for each token, in place of logits."""

from functools import cached_property

import torch

from galley.family import TensorSpec
from galley.family.tensors import HEAD
from galley.model.source import SourceModel


class CriticModel(SourceModel):
    predicts_values = True

    @cached_property
    def tensors(self) -> dict[str, TensorSpec]:
        head = TensorSpec((1, self.text_config["hidden_size"]))
        return {**self.family.tensors(self.text_config), HEAD: head}

    def read(self, name: str, rows: slice = slice(None)) -> torch.Tensor:
        if name != HEAD:
            return super().read(name, rows)
        # The head starts small, so that values start near zero, and equal on every rank.
        shape, generator = self.tensors[HEAD].shape, torch.Generator().manual_seed(0)
        return (torch.randn(shape, generator=generator) * 0.1 / shape[1])[rows]
