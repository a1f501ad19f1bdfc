"""The generation loop of one device: decode, admit, draw, retire."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from galley.errors import InputError
from galley.family import expert_count
from galley.model.causal import CausalModel
from galley.plan.sampler_memory import CACHE_GROWTH
from galley.platform import Platform
from galley.platform.sampling import sampler_pass
from galley.sampler.builtin import prefill
from galley.sampler.builtin.cache import Cache, CacheBudget, CacheShape
from galley.sampler.builtin.decoding import Decoder
from galley.sampler.builtin.draw import draw_batch
from galley.sampler.builtin.prefixes import PrefixCache
from galley.sampler.builtin.scheduler import OpenSample, Scheduler, SharedPrompt
from galley.sampler.engine import Changes, Engine, Output, Request, StopReason
from galley.sampler.stop_strings import StopStrings


class BuiltinEngine(Engine):
    """Generates with the trainer's model code.

    It frees its cache whenever it has no requests, unless it captures graphs and `is_resident`.
    The model's weights must then stay at their addresses. What the cache leaves of `cache_bytes`
    keeps prefixes, until the engine is next preempted.
    """

    def __init__(
        self,
        model: CausalModel,
        platform: Platform,
        cache_bytes: int,
        prefill_tokens: int,
        *,
        reports_routes: bool = False,
        is_resident: bool = False,
    ) -> None:
        self._model, self._platform, self._reports_routes = model, platform, reports_routes
        self._cache_bytes, self._prefill_tokens = cache_bytes, prefill_tokens
        self._stop_strings = StopStrings(model.source.folder)
        captures = platform.can_capture_graph(model.head_weight.dtype, model.has_experts)
        self._keeps_cache = is_resident and captures
        self._decoder: Decoder | None = None
        self._clear()

    @sampler_pass()
    def generate(self, changes: Changes) -> list[Output]:
        try:
            return super().generate(changes)
        except BaseException:  # a step that was cut short leaves the cache and the batch at odds
            self._decoder = None
            self._clear()
            raise

    def preempt(self) -> list[Output]:
        outputs = [self._output(*each, None) for each in enumerate(self._open_samples())]
        self._clear()
        return outputs

    def _clear(self) -> None:
        self._prefixes = PrefixCache()
        self._go_idle()

    def _go_idle(self) -> None:
        self._scheduler, self._has_arrivals = Scheduler(), False
        if not self._keeps_cache:
            self._decoder = None

    def _add(self, requests: Sequence[Request]) -> None:
        self._scheduler.add(requests)
        self._has_arrivals = True

    def _cancel(self, request_ids: Sequence[int]) -> None:
        ids, batch = set(request_ids), self._scheduler.batch
        self._scheduler.drop_waiting(ids)
        self._retire([slot for slot, sample in enumerate(batch) if sample.request.id in ids])

    def _is_busy(self) -> bool:
        return bool(self._scheduler.batch or self._scheduler.waiting)

    def _step(self) -> list[Output]:
        decoder, scheduler = self._make_room(), self._scheduler
        cache, hidden = decoder.cache, decoder(scheduler.batch)
        to_prefill, joined = scheduler.admit()
        if to_prefill:
            self._prefill(to_prefill, cache)
        if joined:
            forked = cache.fork([sample.prompt.slot for sample in joined], first_slot=len(hidden))
            hidden = torch.cat([hidden, forked])

        batch = scheduler.batch
        drawn = draw_batch(
            self._platform.linear(hidden, self._model.head_weight),
            [sample.randomness.random() for sample in batch],
            [sample.request.params for sample in batch],
        )
        finished = {}
        for slot, (sample, draw) in enumerate(zip(batch, drawn, strict=True)):
            sample.tokens.append(draw.token)
            sample.log_probs.append(draw.log_prob)
            sample.support.append(draw.support)
            request, tokens = sample.request, sample.tokens
            if tokens[-1] in request.params.stop_ids or self._stop_strings.end_response(
                request, tokens
            ):
                finished[slot] = self._output(slot, sample, "stop")
            elif len(tokens) == request.params.max_new_tokens:
                finished[slot] = self._output(slot, sample, "length")
        prefill.keep_finished(self._prefixes, cache, {s: batch[s] for s in finished}, hidden)
        self._retire(list(finished))
        return list(finished.values())

    def _retire(self, slots: list[int]) -> None:
        if slots and self._decoder:
            longest = max(len(sample.tokens) for sample in self._scheduler.batch)
            self._decoder.cache.move_samples(self._scheduler.retire(slots), longest)
        if not self._is_busy():
            self._go_idle()

    def _make_room(self) -> Decoder:
        """Makes or resizes the cache for the waiting samples, and returns its decoder."""
        scheduler, has_arrivals, self._has_arrivals = self._scheduler, self._has_arrivals, False
        if self._decoder is None or not (scheduler.batch or scheduler.can_admit()):
            # The longest prompt and the longest response may be too much together. The first
            # sample then goes ahead, so that the queue moves.
            first = scheduler.waiting[0]
            shape = self._best_shape(self._open_samples()) or self._best_shape([first])
            if shape is None:
                raise self._too_long(first.request)
            if self._decoder is None or not self._can_reuse(self._decoder.cache.shape, shape):
                cache = Cache(shape, keeps_routes=self._reports_routes)
                self._decoder = Decoder(self._model, self._platform, cache)
            self._limit_prefixes(self._decoder.cache.shape)
            scheduler.use_cache(self._decoder.cache.shape, is_empty=True)
        elif scheduler.waiting and (has_arrivals or scheduler.next_is_too_long()):
            cache, best = self._decoder.cache, self._best_shape(self._open_samples())
            shape = best and self._budget.regrow(cache.shape, best, scheduler.next_is_too_long())
            if shape and shape != cache.shape and scheduler.fits_in(shape):
                self._limit_prefixes(shape)
                # The old decoder's views and graphs would keep the old tensors.
                self._decoder = Decoder(self._model, self._platform, cache)
                cache.resize(shape)
                scheduler.use_cache(shape, is_empty=False)
        return self._decoder

    def _can_reuse(self, kept: CacheShape, best: CacheShape) -> bool:
        """True if the kept cache is near enough to the `best` shape to save capturing again.

        At the limit of memory, shorter prompts would always allow a few more samples.
        """
        if kept.covers(best):
            return True
        if kept.prompt_tokens < best.prompt_tokens or kept.sample_tokens < best.sample_tokens:
            return False
        groups = Counter(sample.prompt for sample in self._open_samples()).values()
        as_long = self._budget.best_shape(groups, kept.prompt_tokens, kept.sample_tokens + 1)
        gains_much = best.sample_slots >= CACHE_GROWTH * kept.sample_slots
        return as_long is not None and kept.covers(as_long) and not gains_much

    def _limit_prefixes(self, shape: CacheShape) -> None:
        """Evicts the prefixes that are in the way of a cache of this shape."""
        self._prefixes.limit_to(self._cache_bytes - self._budget.probe.bytes_at(shape))

    def _best_shape(self, samples: Sequence[OpenSample]) -> CacheShape | None:
        return self._budget.best_shape(
            Counter(sample.prompt for sample in samples).values(),
            max(len(sample.prompt.tokens) for sample in samples),
            max(sample.request.params.max_new_tokens for sample in samples),
        )

    def _too_long(self, request: Request) -> InputError:
        prompt_tokens, new_tokens = len(request.prompt), request.params.max_new_tokens
        needed = self._budget.probe.bytes_at(CacheShape(1, prompt_tokens, 1, new_tokens - 1))
        return InputError(
            f"One sample of {prompt_tokens} + {new_tokens} tokens needs {needed / 2**30:.3g} GiB "
            "of cache. Raise rollout.cache_gib, or lower rollout.max_new_tokens."
        )

    def _open_samples(self) -> list[OpenSample]:
        return [*self._scheduler.batch, *self._scheduler.waiting]

    @cached_property
    def _budget(self) -> CacheBudget:
        probe = Cache(CacheShape(1, 1, 1, 1), keeps_routes=self._reports_routes)
        prefill.compute(self._model, self._platform, probe, [prefill.Piece(0, 0, (0,))])
        return CacheBudget(probe, self._cache_bytes)

    def _prefill(self, new: Sequence[SharedPrompt], cache: Cache) -> None:
        is_recurrent = bool(self._budget.probe.prompt_states)
        job = prefill.Prefill(self._prefixes, cache, new, self._scheduler.prompts, is_recurrent)
        for pieces in job.levels():
            for row in prefill.rows(pieces, self._prefill_tokens):
                prefill.compute(self._model, self._platform, cache, row)

    def _output(self, slot: int, sample: OpenSample, stop_reason: StopReason | None) -> Output:
        request, routes = sample.request, None
        if self._reports_routes and self._decoder and sample.tokens:
            rows = self._decoder.cache.routes(
                sample.prompt.slot, len(request.prompt), slot, len(sample.tokens) - 1
            )
            narrowest = np.min_scalar_type(expert_count(self._model.source.text_config) - 1)
            routes = rows[request.known_routes :].cpu().numpy().astype(narrowest)
        return Output(
            request.id,
            np.array(sample.tokens, dtype=np.int64),
            np.array(sample.log_probs, dtype=np.float32),
            stop_reason,
            np.array(sample.support, dtype=np.int64) if request.params.truncates else None,
            routes=routes,
        )
