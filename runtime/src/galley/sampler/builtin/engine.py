"""The generation loop of one device: admit, draw, retire, decode."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from galley.model.causal import CausalModel
from galley.packing.log_probs import scaled_logits
from galley.platform import Platform
from galley.platform.kernels.segments import Segments
from galley.platform.sampling import sampler_pass
from galley.sampler.base import Order, Request, Trajectory
from galley.sampler.builtin.cache import Cache, CacheShape, fit_cache
from galley.sampler.builtin.decoding import Decoder
from galley.sampler.builtin.draw import draw
from galley.sampler.builtin.mixers import PrefillMixer
from galley.sampler.builtin.scheduler import Running, Scheduler


class Engine:
    def __init__(
        self, model: CausalModel, platform: Platform, cache_bytes: int, prefill_tokens: int
    ) -> None:
        self._model, self._platform = model, platform
        self._cache_bytes, self._prefill_tokens = cache_bytes, prefill_tokens
        self._device = model.head_weight.device

    @cached_property
    def _probe(self) -> Cache:
        """The cache of a single token, which shows what any other will take."""
        probe = Cache(CacheShape(1, 1, 1, 1))
        self._prefill({0: (0,)}, probe)
        return probe

    def generate_all(self, order: Order) -> list[Trajectory]:
        return list(self.generate(order))

    @sampler_pass()
    def generate(self, order: Order) -> Iterator[Trajectory]:
        requests, sampling = order.requests, order.sampling
        if not requests:
            return
        shape = fit_cache(
            self._probe, requests.values(), sampling.max_new_tokens, self._cache_bytes
        )
        cache, scheduler = Cache(shape), Scheduler(requests, shape.prompt_slots, shape.sample_slots)
        decode, head = (
            Decoder(self._model, self._platform, cache, requests),
            self._model.head_weight,
        )
        prompt_hidden = head.new_empty(shape.prompt_slots, head.shape[1])
        while scheduler.busy:
            hidden = decode(scheduler.batch)
            to_prefill, joined = scheduler.admit()
            for prompts in self._prefill_batches(to_prefill, requests):
                prompt_hidden[list(prompts)] = self._prefill(prompts, cache)
            if joined:
                prompt_slots = [sample.prompt_slot for sample in joined]
                cache.fork(prompt_slots, first_slot=len(hidden))
                hidden = torch.cat([hidden, prompt_hidden[prompt_slots]])

            batch = scheduler.batch
            uniforms = [sample.randomness.random() for sample in batch]
            logits = scaled_logits(self._platform.linear(hidden, head), sampling.temperature or 1.0)
            drawn = draw(logits, uniforms, sampling)
            finished = []
            for slot, sample in enumerate(batch):
                sample.tokens.append(drawn.tokens[slot])
                sample.log_probs.append(drawn.log_probs[slot])
                sample.support.append(drawn.support[slot])
                stopped = sample.tokens[-1] in sampling.stop_ids
                if stopped or len(sample.tokens) == sampling.max_new_tokens:
                    finished.append(slot)
                    yield _trajectory(sample, stopped, order)
            longest = max(len(sample.tokens) for sample in batch)
            cache.move_samples(scheduler.retire(finished), longest)

    def _prefill_batches(
        self, slots: Mapping[int, int], requests: Mapping[int, Request]
    ) -> Iterator[dict[int, tuple[int, ...]]]:
        prompts: dict[int, tuple[int, ...]] = {}
        tokens = 0
        for request, slot in slots.items():
            prompt = requests[request].prompt
            if prompts and tokens + len(prompt) > self._prefill_tokens:
                yield prompts
                prompts, tokens = {}, 0
            prompts[slot] = prompt
            tokens += len(prompt)
        if prompts:
            yield prompts

    @sampler_pass()
    def _prefill(self, prompts: Mapping[int, tuple[int, ...]], cache: Cache) -> Tensor:
        """Caches the prompts in their slots, and returns the last hidden state of each."""
        lengths = tuple(map(len, prompts.values()))
        segments = Segments(lengths, (None,) * len(lengths), self._device)
        tokens = torch.tensor(
            [t for prompt in prompts.values() for t in prompt], device=self._device
        )
        slots = torch.tensor(list(prompts), device=self._device)
        mixer = PrefillMixer(self._platform, segments, cache, slots)
        hidden: Tensor = self._model(tokens, segments.positions, mixer)
        return hidden[segments.last_tokens]


def _trajectory(sample: Running, stopped: bool, order: Order) -> Trajectory:
    return Trajectory(
        prompt=order.requests[sample.request].prompt,
        response=np.array(sample.tokens),
        loss_mask=np.ones(len(sample.tokens), dtype=bool),
        support=np.array(sample.support) if order.sampling.truncates else None,
        request=sample.request,
        index=sample.index,
        log_probs=np.array(sample.log_probs, dtype=np.float32),
        stop_reason="stop" if stopped else "length",
        policy_version=order.policy_version,
    )
