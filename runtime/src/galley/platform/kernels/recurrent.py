"""Implements linear attention's gated delta rule on a packed row."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from galley.platform.kernels.segments import Segments, Sequences

CHUNK_TOKENS = 64
L2_EPSILON = 1e-6
LevelKernel = Callable[
    [Sequence[Tensor], Sequences, Tensor | None, bool], tuple[Tensor, Tensor | None]
]
"""Runs the delta rule's five columns from initial states, and returns final ones if asked to."""


class DecayWeights(NamedTuple):
    """Holds Gated DeltaNet's two weights for each value head.

    A kernel that gets them takes its columns raw, and itself does what `prepared_columns` does.
    """

    a_log: Tensor
    dt_bias: Tensor


def l2_normalized(heads: Tensor, scale: float) -> Tensor:
    heads = heads.float()
    return heads * (torch.rsqrt(heads.square().sum(-1, keepdim=True) + L2_EPSILON) * scale)


def prepared_columns(
    columns: Sequence[Tensor],
    decay_weights: DecayWeights | None,
    normalize: Callable[[Tensor, float], Tensor] = l2_normalized,
) -> Sequence[Tensor]:
    """Normalises raw queries and keys, repeats them for each value head, and computes the gates."""
    if decay_weights is None:
        return columns
    query, key, value, step, beta = columns
    query, key = normalize(query, key.shape[-1] ** -0.5), normalize(key, 1.0)
    if (group := value.shape[1] // key.shape[1]) > 1:
        query, key = (heads.repeat_interleave(group, 1) for heads in (query, key))
    log_decay = -decay_weights.a_log.float().exp() * softplus(step.float() + decay_weights.dt_bias)
    return query, key, value, log_decay, beta.float().sigmoid()


def delta_rule_by_level(
    kernel: LevelKernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    segments: Segments,
    initial: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Calls `kernel` once for each level, whose segments start from their parents' final states.

    The first level starts from `initial`. It returns the outputs, and the final states of that
    level if the kernel gave them.
    """
    columns, levels = (query, key, value, log_decay, beta), segments.levels
    whole = torch.empty_like(value)
    states: list[Tensor] = []
    for level in levels:
        sequences = level.sequences
        if level.parents is not None:
            initial = states[-1].index_select(0, level.parents)
        # Only the next level and the sampler's prefill read the final states.
        needs_states = level is not levels[-1] or (
            level is levels[0] and not torch.is_grad_enabled()
        )
        output, final = kernel(
            [sequences.gather(x) for x in columns], sequences, initial, needs_states
        )
        if len(levels) == 1:
            return output, final
        sequences.put(whole, output)
        if final is not None:
            states.append(final)
    return whole, states[0]


def blocked_delta_rule(
    columns: Sequence[Tensor], sequences: Sequences, initial: Tensor | None, needs_states: bool
) -> tuple[Tensor, Tensor | None]:
    blocks = sequences.blocks
    query, key, value, *gates = (blocks.split(column.float()) for column in columns)
    # With no decay and no write, padding leaves the state as the last real token left it.
    log_decay, beta = map(blocks.zero_padding, gates)
    states = [None if initial is None else initial.index_select(0, m) for m in blocks.members]
    outputs, finals = zip(
        *map(chunked_delta_rule, query, key, value, log_decay, beta, states), strict=True
    )
    output = blocks.join(outputs).to(columns[2].dtype)
    return output, torch.cat(finals).index_select(0, blocks.order) if needs_states else None


def packed_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor,
    segments: Segments,
    decay_weights: DecayWeights | None = None,
    initial: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    query, key, value, decay, beta = prepared_columns(
        (query, key, value, decay, beta), decay_weights
    )
    return delta_rule_by_level(
        blocked_delta_rule, query, key, value, decay, beta, segments, initial
    )


def chunked_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Computes `delta_rule_step` along [batch, tokens, heads, dim], a chunk of tokens at a time.

    What a token writes depends linearly on what earlier tokens of its chunk wrote, so a chunk's
    writes are the solution of one triangular system (Yang et al., Gated Delta Networks, 2024).
    """
    batch, length, heads, _ = key.shape
    size = min(CHUNK_TOKENS, length)

    def chunked(column: Tensor) -> Tensor:
        """Returns the column as [chunks, batch, heads, size, dim]."""
        padded = pad(column, (0, 0, 0, 0, 0, -length % size))
        return torch.unflatten(padded, 1, (-1, size)).permute(1, 0, 3, 2, 4).contiguous()

    query, key, value, beta = map(chunked, (query, key, value, beta[..., None]))
    elapsed = chunked(log_decay[..., None]).cumsum(-2)
    identity = torch.eye(size, device=key.device)
    later = identity.cumsum(1).bool().triu(1)
    between = (elapsed - elapsed.mT).masked_fill(later, -torch.inf).exp()
    overlap = key @ key.mT * between * beta
    to_writes = torch.linalg.solve_triangular(overlap, identity, upper=False, unitriangular=True)
    since_start, until_end = elapsed.exp(), (elapsed[..., -1:, :] - elapsed).exp()

    if state is None:
        state = key.new_zeros(batch, heads, key.shape[-1], value.shape[-1])
    outputs = []
    for q, k, v, solver, reads, since, until in zip(
        query,
        key,
        value,
        to_writes * beta.mT,
        query @ key.mT * between,
        since_start,
        until_end,
        strict=True,
    ):
        writes = solver @ (v - since * (k @ state))
        outputs.append(since * (q @ state) + reads @ writes)
        state = state * since[..., -1:, :] + (k * until).mT @ writes
    return torch.cat(outputs, 2)[:, :, :length].transpose(1, 2), state


def delta_rule_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor,
    state: Tensor,
    decay_weights: DecayWeights | None = None,
) -> Tensor:
    """Runs one token of [batch, heads, dim], and updates the [batch, heads, key, value] state."""
    query, key, value, log_decay, beta = prepared_columns(
        (query, key, value, decay, beta), decay_weights
    )
    q, k, v = (column.float()[:, :, None] for column in (query, key, value))
    state.mul_(log_decay.exp()[..., None, None])
    state.addcmul_(k.mT, (v - k @ state) * beta[..., None, None])
    return (q @ state)[:, :, 0].to(value.dtype)
