"""The kernels that keep a batch's books, for text without speculation.

Throughout, `rows` gives each request's row in the runner's tables, and `starts` where its tokens
begin in the batch.
"""

from typing import Any

import torch
from torch import Tensor


def _tokens(rows: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """For each token of the batch: its request's row, and its place among that request's."""
    request = torch.repeat_interleave(starts[: len(rows) + 1].diff().long())
    return rows.long()[request], torch.arange(len(request)) - starts[request]


def _slots(table: Tensor, row: Tensor, positions: Tensor, size: int) -> Tensor:
    positions = positions[: len(row)]
    return table[row, positions // size].long() * size + positions % size


def slots_in_order(
    starts: Tensor, positions: Tensor, table: Tensor, out: Tensor, size: int
) -> None:
    """vLLM 0.23 keeps its table in the batch's order."""
    row, _ = _tokens(torch.arange(len(starts) - 1), starts)
    out[: len(row)] = _slots(table, row, positions, size)


def slots_by_row(
    table: Tensor,
    out: Tensor,
    rows: Tensor,
    starts: Tensor,
    positions: Tensor,
    size: int,
    enabled: bool,
    padding: int,
) -> None:
    out.fill_(padding)
    if enabled:
        row, _ = _tokens(rows, starts)
        out[: len(row)] = _slots(table, row, positions, size)


def block_tables(table: Tensor, out: Tensor, rows: Tensor, counts: Tensor, padded: int) -> None:
    out[:padded] = 0
    out[: len(rows)] = table[rows.long()]


def prompt_tokens(
    out: Tensor,
    upcoming: Tensor,
    rows: Tensor,
    starts: Tensor,
    known: Tensor,
    prompt_lengths: Tensor,
    computed: Tensor,
) -> None:
    row, place = _tokens(rows, starts)
    in_prompt = computed[row] < prompt_lengths[row]
    out[: len(row)][in_prompt] = known[row, computed[row] + place][in_prompt].to(out)


def positions_and_lengths(
    rows: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    row, place = _tokens(rows, starts)
    positions[: len(row)] = computed[row] + place
    lengths.zero_()[: len(rows)] = computed[rows.long()] + starts[: len(rows) + 1].diff()


def multimodal_positions(
    out: Tensor, _: Tensor, __: Tensor, rows: Tensor, starts: Tensor, ___: Tensor, computed: Tensor
) -> None:
    row, place = _tokens(rows, starts)
    out[:, : len(row)] = computed[row] + place  # all three axes agree on text


def decoding_tokens(
    out: Tensor,
    rows: Tensor,
    latest: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prompt_lengths: Tensor,
    *_: Any,
) -> Tensor:
    """Returns the place of each request's last token."""
    last = starts[1:][: len(rows)].long() - 1
    for request, row in enumerate(rows.tolist()):
        if lengths[request] > prompt_lengths[row]:
            out[last[request]] = int(latest[row])
    return last


def record_step(
    rows: Tensor,
    computed: Tensor,
    latest: Tensor,
    histograms: Tensor | None,
    drawn: Tensor,
    drawn_counts: Tensor,
    rejected: Tensor,
    starts: Tensor | None,
    known: Tensor,
    totals: Tensor,
) -> None:
    present = (rows >= 0).nonzero()[:, 0]
    if starts is not None:
        computed[rows[present].long()] += starts.diff()[present].to(computed)
    finished = present[drawn_counts[present] > 0]
    row, token = rows[finished].long(), drawn[finished, 0]
    known[row, totals[row].long()] = token.to(known)
    latest.view(-1)[row] = token.to(latest)
    totals[row] += 1
    if histograms is not None:
        histograms[row, token.long()] += 1


def gumbel_draw(
    logits: Tensor,
    rows: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    divide: bool,
    *_: Any,
) -> Tensor:
    scores = logits.to(torch.float64, copy=True)
    for request, row in enumerate(rows.tolist()):
        if temperature := float(temperatures[row]):
            seed = (int(seeds[row]) + 0x9E3779B1 * int(positions[request])) % 2**63
            noise = torch.empty_like(scores[request])
            noise.exponential_(generator=torch.Generator().manual_seed(seed))
            scores[request] = scores[request] / (temperature if divide else 1) - noise.log()
    return scores.argmax(-1)


KERNELS = {
    "combine_sampled_and_draft_tokens_cpu": decoding_tokens,
    "compute_slot_mapping_cpu": slots_by_row,
    "compute_slot_mapping_kernel_impl": slots_in_order,
    "gather_block_table_cpu": block_tables,
    "gumbel_sample_cpu": gumbel_draw,
    "post_update_cpu": record_step,
    "prepare_mrope_positions_cpu": multimodal_positions,
    "prepare_pos_seq_lens_cpu": positions_and_lengths,
    "prepare_prefill_inputs_cpu": prompt_tokens,
}
