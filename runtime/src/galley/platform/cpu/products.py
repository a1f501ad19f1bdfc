"""Products of a weight with few rows, as in decoding, where reading the weight is the cost."""

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

FEW_ROWS = 128
VECTOR_ROWS = 8  # 27 rows take half as long again as 32
# Below this many outputs, oneDNN's cost for each call outweighs its speed.
ONEDNN_OUTPUTS = 768
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()


def fast_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """With the weight on the left, the libraries stream it and do not repack it.

    The result is then transposed in memory, which is also how the next product wants it.
    """
    outputs, inputs = weight.shape
    count = rows.numel() // inputs
    # Only for the sampler: a reference must round as the policy does, or equal weights have a KL.
    is_sampling = torch.is_inference_mode_enabled()
    if not is_sampling or not 1 < count <= FEW_ROWS or weight.dtype != torch.float32:
        return linear(rows, weight)
    flat = rows.reshape(count, inputs)
    missing = -count % VECTOR_ROWS if count > VECTOR_ROWS // 2 else 0
    if HAS_ONEDNN and outputs >= ONEDNN_OUTPUTS and count > VECTOR_ROWS // 2:
        columns = pad(flat.T, (0, missing)) if missing else flat.T
        product = torch.ops.mkldnn._linear_pointwise(
            weight, columns.contiguous().T, None, "none", [], ""
        )
    else:
        flat = pad(flat, (0, 0, 0, missing)) if missing else flat
        product = torch.mm(weight, flat.T if count > VECTOR_ROWS else flat.contiguous().T)
    result: Tensor = (product[:, :count] if missing else product).T
    return result.view(*rows.shape[:-1], outputs)
