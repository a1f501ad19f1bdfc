"""Spares a pipeline's stages the exchange of shapes, at which the host would wait each time."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer import TransformerConfig


def known_shapes(lengths: Sequence[int], config: TransformerConfig) -> AbstractContextManager[Any]:
    """Has Megatron take the shapes that it receives from the micro-batches' tokens on this rank.

    A stage gets its activations in the micro-batches' order, and its gradients too. The interleaved
    schedule asks for no shapes, since its micro-batches are equally long.
    """
    parts = config.tensor_model_parallel_size if config.sequence_parallel else 1
    shapes = [[length // parts, 1, config.hidden_size] for length in lengths]
    activations, gradients = iter(shapes), iter(shapes)

    def next_shapes(
        communicator: object, to_next: object, to_previous: object, recv_prev: bool, recv_next: bool
    ) -> tuple[list[int] | None, list[int] | None]:
        return next(activations) if recv_prev else None, next(gradients) if recv_next else None

    return patch.object(P2PCommunicator, "_communicate_shapes", next_shapes)
