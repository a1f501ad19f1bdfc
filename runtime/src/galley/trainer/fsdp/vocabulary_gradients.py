"""Adds the gradients of an unsharded embedding and head straight to their master weights'.

Autograd would first make each of them in full, for every micro-batch. They are a model's largest
tensors, and all but a few rows of the embedding's would be zeros.
"""

import torch
from torch import Tensor, nn


def gradient_sum(master: Tensor) -> Tensor:
    """Returns the sum of a master weight's gradients since the last step, to add to."""
    if master.grad is None:
        master.grad = torch.zeros_like(master)
    return master.grad


def accumulate_by_rows(embedding: nn.Embedding, master: Tensor) -> None:
    """Makes the embedding's backward pass add only the rows that it looked up."""
    if type(embedding) is not nn.Embedding:  # a subclass may scale the rows, as Gemma's does
        return

    def add(tokens: Tensor, grad: Tensor) -> None:
        grad = grad.flatten(0, -2).float()
        if embedding.padding_idx is not None:  # torch's embedding does not train this row
            grad = grad.masked_fill(tokens[:, None] == embedding.padding_idx, 0)
        gradient_sum(master).index_add_(0, tokens, grad)

    def intercept(module: nn.Module, inputs: tuple[Tensor], rows: Tensor) -> Tensor:
        if rows.requires_grad:
            # The backward pass ends at this new leaf, so it never makes the whole gradient.
            rows = rows.detach().requires_grad_()
            rows.register_hook(lambda grad: add(inputs[0].flatten(), grad))
        return rows

    embedding.register_forward_hook(intercept)
