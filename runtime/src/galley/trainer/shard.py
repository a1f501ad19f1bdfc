"""Takes one rank's part of a micro-batch from tokens to a loss, for every backend."""

from dataclasses import dataclass

import torch
from torch import Tensor

from galley.cluster.worker import Worker
from galley.packing.collectives import Group, summed
from galley.packing.log_probs import token_log_probs
from galley.packing.mixer import PackedMixer
from galley.packing.routing import RoutingMonitor
from galley.packing.ulysses import UlyssesMixer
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
        self._batch = batch = microbatch.batch.to(worker.device)
        self._span = own_part(len(batch.tokens), groups.context)
        self.tokens, self.positions = batch.tokens[self._span], batch.segments.positions[self._span]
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

    def loss(self, hidden: Tensor, head: Tensor, spec: TrainerSpec) -> Tensor:
        """Returns the whole micro-batch's loss, with a gradient for this rank's tokens only."""
        batch, span = self._batch, self._span
        own = ((batch.sources >= span.start) & (batch.sources < span.stop)).nonzero()[:, 0]
        sources = batch.sources[own] - span.start
        if spec.source.predicts_values:
            outputs = (hidden.float() @ head[0].float()).index_select(0, sources)
            entropy = torch.zeros_like(outputs)
        else:
            support = spec.cutoff if batch.support is None else batch.support[own]
            targets, group = batch.targets[own], self._groups.vocabulary
            outputs, entropy = token_log_probs(
                self._platform,
                hidden,
                head,
                sources,
                targets,
                None if self._microbatch.whole_vocabulary else support,
                spec.temperature,
                group,
                spec.vocabulary,
            )
        token_outputs = TokenOutputs(
            self._whole(outputs, own), self._whole(entropy, own), batch.target_counts
        )
        loss, self._result = self._microbatch.evaluate(token_outputs)
        return loss

    def results(self) -> list[MicrobatchResult]:
        """Returns the results on the first CP and TP rank only, since the others hold the same."""
        if any(group and group.rank() for group in (self._groups.context, self._groups.vocabulary)):
            return []
        return [self._result, MicrobatchResult.of_routing(self._routing)]

    def _whole(self, values: Tensor, places: Tensor) -> Tensor:
        if self._groups.context is None:
            return values
        whole = torch.zeros_like(self._batch.targets, dtype=values.dtype)
        summed(whole.index_copy_(0, places, values.detach()), self._groups.context)
        return whole.index_copy(0, places, values)
