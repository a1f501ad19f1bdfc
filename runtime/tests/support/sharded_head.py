"""Runs the output head on a rank, with the vocabulary divided among all the ranks."""

import torch
import torch.distributed as dist

from galley.packing.log_probs import token_log_probs


def on_own_shard(hidden, weight, mix, arguments, vocabulary, worker):
    """Returns the head's results, and this shard's gradients of their sum weighted by `mix`."""
    hidden = hidden.detach().requires_grad_()
    shard = weight.detach().chunk(dist.get_world_size())[worker.rank].requires_grad_()
    values = torch.stack(
        token_log_probs(worker.platform, hidden, shard, *arguments, dist.group.WORLD, vocabulary)
    )
    return values.detach(), *torch.autograd.grad(values, [hidden, shard], mix)
