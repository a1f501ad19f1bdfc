"""The fused operators, from their definitions. Each refuses what its documentation rules out."""

from itertools import pairwise

import torch

from strict_device.kernels import calls, kernel
from strict_device.state import require

UNLIMITED = 2**31 - 1


def _check_inputs(*tensors):
    require(len({tensor.dtype for tensor in tensors}) == 1, "all inputs have one dtype")
    require(tensors[0].dtype in (torch.float16, torch.bfloat16, torch.float32), "no float64")
    require(all(tensor.numel() for tensor in tensors), "no input is empty")


@kernel
def npu_fusion_attention(
    query,
    key,
    value,
    head_num,
    input_layout,
    pse=None,
    padding_mask=None,
    atten_mask=None,
    scale=1.0,
    keep_prob=1.0,
    pre_tockens=UNLIMITED,
    next_tockens=UNLIMITED,
    inner_precise=0,
    prefix=None,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    sparse_mode=0,
    gen_mask_parallel=True,
    sync=False,
    softmax_layout="",
):
    calls[f"npu_fusion_attention {input_layout}"] += 1
    _check_inputs(query, key, value)
    others = (pse, padding_mask, prefix, keep_prob, pre_tockens, next_tockens, inner_precise)
    if others != (None, None, None, 1.0, UNLIMITED, UNLIMITED, 0) or sparse_mode > 3:
        raise NotImplementedError("The stand-in does not model these arguments.")
    require(query.shape[-2] == head_num, "head_num is the query's")
    require(head_num % key.shape[-2] == 0, "the key heads divide the query's")
    require(query.shape[-1] <= 768, "heads are at most 768 wide")
    if atten_mask is not None:
        require(atten_mask.dtype in (torch.bool, torch.uint8), "the mask is bool or uint8")
        if sparse_mode >= 2:
            triangle = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
            require(atten_mask.bool().equal(triangle), "causal modes take the 2048 triangle")
    if input_layout == "TND":
        require(atten_mask is None or atten_mask.ndim == 2, "a packed mask is [S, S]")
        spans = _sequences(query, key, actual_seq_qlen, actual_seq_kvlen)
        rows = [
            _attend(query[a], key[b], value[b], atten_mask, scale, sparse_mode) for a, b in spans
        ]
        outputs, *statistics = zip(*rows, strict=True)
        most, total = (_laid_out(parts, softmax_layout) for parts in statistics)
        return torch.cat(outputs), most, total, None, 0, 0, 0
    require(input_layout == "BSND" and query.ndim == 4, "the stand-in has TND and BSND")
    masks = [atten_mask] * len(query)
    if atten_mask is not None and atten_mask.ndim == 4:
        masks = atten_mask.expand(len(query), -1, query.shape[1], key.shape[1])
    rows = zip(query, key, value, masks, strict=True)
    output = torch.stack([_attend(*row, scale, sparse_mode)[0] for row in rows])
    return output, None, None, None, 0, 0, 0


@kernel
def npu_fusion_attention_grad(
    query,
    key,
    value,
    dy,
    head_num,
    input_layout,
    *,
    atten_mask=None,
    softmax_max=None,
    softmax_sum=None,
    attention_in=None,
    scale_value=1.0,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    sparse_mode=0,
    softmax_layout="",
):
    """Rebuilds the weights from the given statistics, and not from the scores alone."""
    _check_inputs(query, key, value, dy, attention_in)
    if (input_layout, softmax_layout) != ("TND", "TND"):
        raise NotImplementedError("The stand-in does not model other layouts.")
    for statistic in (softmax_max, softmax_sum):
        is_float = statistic.dtype == torch.float32
        require(is_float and statistic.shape == (len(query), head_num, 8), "statistics are [T,N,8]")
    offsets = (softmax_max + softmax_sum.log())[..., 0].T[..., None]
    expected = (dy.float() * attention_in.float()).sum(-1).T[..., None]
    with torch.enable_grad():
        q, k, v = inputs = [x.detach().float().requires_grad_() for x in (query, key, value)]
        total = 0
        for a, b in _sequences(query, key, actual_seq_qlen, actual_seq_kvlen):
            weights = (
                _scores(q[a], k[b], atten_mask, scale_value, sparse_mode) - offsets[:, a]
            ).exp()
            gains = torch.einsum("qhd,khd->hqk", dy[a].float(), _for_each_head(v[b], query))
            total += (weights * (gains - expected[:, a])).sum()
        return *(x.to(query.dtype) for x in torch.autograd.grad(total, inputs)), None, None


def _sequences(query, key, query_ends, key_ends):
    for ends, tokens in ((query_ends, query), (key_ends, key)):
        require(isinstance(ends, list) and ends[-1] == len(tokens), "lengths are lists of ends")
        require(len(ends) <= 1024 and len(tokens) <= 2**20, "1K sequences and 1M tokens")
    spans = zip(pairwise([0, *query_ends]), pairwise([0, *key_ends]), strict=True)
    return [(slice(*own), slice(*seen)) for own, seen in spans]


def _laid_out(by_sequence, layout):
    """Returns [T, N, 8]. Unless the layout is TND, each sequence's part is in the order N, T."""
    parts = [(x.T if layout == "TND" else x).flatten() for x in by_sequence]
    return torch.cat(parts).view(-1, len(by_sequence[0]), 1).repeat(1, 1, 8).detach()


def _attend(query, key, value, mask, scale, mode):
    """Returns the output, and the softmax's maximum and sum as [heads, queries]."""
    scores = _scores(query, key, mask, scale, mode)
    output = torch.einsum("hqk,khd->qhd", scores.softmax(-1), _for_each_head(value, query))
    most = scores.amax(-1)
    return output.to(query.dtype), most, (scores - most[..., None]).exp().sum(-1)


def _scores(query, key, mask, scale, mode):
    scores = torch.einsum("qhd,khd->hqk", query.float(), _for_each_head(key, query)) * scale
    if mask is None:  # without one it attends everywhere, whatever the mode
        return scores
    if mode >= 2:
        shift = len(key) - len(query) if mode == 3 else 0
        mask = torch.ones(len(query), len(key)).triu(shift + 1)
    mask = mask.bool()[..., : len(query), : len(key)]
    require(not mask.all(-1).any(), "no row is wholly masked")
    return scores.masked_fill(mask, -torch.inf)


def _for_each_head(shared, query):
    return shared.float().repeat_interleave(query.shape[1] // shared.shape[1], 1)


@kernel
def npu_rms_norm(input, gamma, epsilon=1e-6):
    _check_inputs(input, gamma)
    reciprocal = (input.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (input.float() * reciprocal * gamma.float()).to(input.dtype), reciprocal


@kernel
def npu_swiglu(input, dim=-1):
    _check_inputs(input)
    require(input.shape[dim] % 2 == 0, "the axis is even")
    first, second = input.float().chunk(2, dim)
    return (first * first.sigmoid() * second).to(input.dtype)


@kernel
def npu_rotary_mul(input, r1, r2, rotary_mode="half"):
    _check_inputs(input, r1, r2)
    require(rotary_mode == "half" and input.ndim == r1.ndim == r2.ndim == 4, "inputs are 4-D")
    batch, length, heads, width = input.shape
    require(r1.shape == r2.shape == (1, length, 1, width), "beside BSND, cos and sin are 1S1D")
    require(max(batch, heads) < 1000 and width < 896 and width % 2 == 0, "the sizes' limits")
    first, second = input.float().chunk(2, -1)
    return (input.float() * r1 + torch.cat([-second, first], -1) * r2).to(input.dtype)


@kernel
@torch.no_grad()  # the real one has no gradient either
def npu_grouped_matmul(
    x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0
):
    require(len(x) == len(weight) == 1 and split_item in (2, 3), "one tensor in, one out")
    (left,), (right,) = x, weight
    _check_inputs(left, right)
    require(group_list.dtype == torch.int64, "group_list is an int64 tensor")
    ends = (group_list.cumsum(0) if group_list_type else group_list).tolist()
    spans = list(pairwise([0, *ends]))
    if group_type == 0:
        require(left.is_contiguous() and ends[-1] == len(left), "rows divide, untransposed")
        return [torch.cat([_times(left[a:b], w) for (a, b), w in zip(spans, right, strict=True)])]
    require(group_type == 2 and ends[-1] == len(right), "group_type is 0 or 2")
    require(left.T.is_contiguous() and right.is_contiguous(), "only x is transposed")
    return [torch.stack([_times(left[:, a:b], right[a:b]) for a, b in spans])]


@kernel
def npu_moe_token_permute(tokens, indices):
    _check_inputs(tokens)
    require(tokens.dtype == torch.bfloat16 and indices.dtype == torch.int64, "bfloat16 and int64")
    require(tokens.ndim == indices.ndim == 2 and len(tokens) == len(indices), "a row a token")
    require(indices.shape[1] <= 512 and indices.numel() < 2**24 - 1, "the sizes' limits")
    order = indices.flatten().argsort(stable=True)
    return tokens.float()[order // indices.shape[1]].bfloat16(), order.argsort().int()


@kernel
def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None):
    if probs is None:
        raise NotImplementedError("The stand-in always sums by probs.")
    _check_inputs(permuted_tokens, probs)
    require(probs.dtype == torch.bfloat16 and sorted_indices.dtype == torch.int32, "its dtypes")
    require(sorted_indices.shape == (probs.numel(),) == permuted_tokens.shape[:1], "a row a prob")
    by_token = permuted_tokens.float()[sorted_indices].view(*probs.shape, -1)
    return (by_token * probs.float()[..., None]).sum(1).bfloat16()


def _times(left, right):
    return (left.float() @ right.float()).to(left.dtype)
