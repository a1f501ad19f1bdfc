"""Takes one rank's part of a micro-batch from tokens to a loss, for every backend."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from galley.cluster.worker import Worker
from galley.packing.collectives import Group, summed
from galley.packing.log_probs import token_log_probs
from galley.packing.mixer import PackedMixer
from galley.packing.routing import RoutingMonitor
from galley.packing.ulysses import UlyssesMixer
from galley.platform.transfers import upload
from galley.trainer.loss import TokenOutputs
from galley.trainer.microbatch import Microbatch, MicrobatchResult
from galley.trainer.spec import TrainerSpec


@dataclass(frozen=True)
class Groups:
    """Holds the process groups that share one micro-batch, named by what they split."""

    context: Group = None
    vocabulary: Group = None
    routed_tokens: Group = None
    """This is the CP group, or the TP and CP group under sequence parallelism."""


def own_part(length: int, group: Group) -> slice:
    if group is None:
        return slice(0, length)
    size = length // group.size()
    return slice(group.rank() * size, (group.rank() + 1) * size)


class Shard:
    def __init__(self, microbatch: Microbatch, worker: Worker, groups: Groups) -> None:
        self._microbatch, self._groups, self._platform = microbatch, groups, worker.platform
        batch, span = microbatch.batch, own_part(len(microbatch.batch.tokens), groups.context)
        if groups.context is not None:
            batch, places = batch.predicted_from(span)
            self._places = upload(places, worker.device)
        self._batch = batch = batch.to(worker.device)
        self.tokens, self.positions = batch.tokens[span], batch.segments.positions[span]
        routed = own_part(len(batch.tokens), groups.routed_tokens)
        self._routing = RoutingMonitor(
            batch, microbatch.router_loss_scale, routed, groups.routed_tokens
        )
        self.mixer = (
            PackedMixer(worker.platform, batch.segments, self._routing)
            if groups.context is None
            else UlyssesMixer(worker.platform, batch.segments, self._routing, groups.context)
        )
        self._result = MicrobatchResult()

    def loss(
        self,
        hidden: Tensor,
        head: Tensor,
        spec: TrainerSpec,
        get_head_gradient_sum: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """Returns the whole micro-batch's loss, with a gradient for this rank's tokens only.

        With `get_head_gradient_sum`, the head's gradient is added to the tensor that it returns.
        """
        batch = self._batch
        if spec.source.predicts_values:
            outputs = (hidden.float() @ head[0].float()).index_select(0, batch.sources)
            entropy = torch.zeros_like(outputs)
        else:
            support = spec.cutoff if batch.support is None else batch.support
            outputs, entropy = token_log_probs(
                self._platform,
                hidden,
                head,
                batch.sources,
                batch.targets,
                None if self._microbatch.whole_vocabulary else support,
                spec.temperature,
                self._groups.vocabulary,
                spec.vocabulary,
                self._microbatch.batch.max_support,
                get_head_gradient_sum,
            )
        token_outputs = TokenOutputs(*self._whole(outputs, entropy), batch.target_counts)
        loss, self._result = self._microbatch.evaluate(token_outputs)
        return loss

    def results(self) -> list[MicrobatchResult]:
        """Returns the results on the first CP and TP rank only, since the others hold the same."""
        if any(group and group.rank() for group in (self._groups.context, self._groups.vocabulary)):
            return []
        return [self._result, MicrobatchResult.of_routing(self._routing)]

    def _whole(self, outputs: Tensor, entropy: Tensor) -> tuple[Tensor, Tensor]:
        """Adds the other CP ranks' values to this rank's, which alone have a gradient."""
        if self._groups.context is None:
            return outputs, entropy
        places, both = self._places, outputs.new_zeros(2, sum(self._batch.target_counts))
        both.index_copy_(1, places, torch.stack([outputs, entropy]).detach())
        summed(both, self._groups.context)
        return both[0].index_copy(0, places, outputs), both[1].index_copy(0, places, entropy)
