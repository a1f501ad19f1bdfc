"""Estimates the sampler's memory on one device, and how many samples vLLM may run at once."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from galley.plan.dimensions import Dimensions
from galley.plan.placement import Placement
from galley.recipe import Recipe

MARGIN = 0.05
"""The share of a memory limit that the estimate is too rough to count on."""
# vLLM's own default on its largest devices. More would cost memory for logits, and gain no speed.
MAX_SEQUENCES = 1024
# vLLM limits a batch to max_num_seqs x max_model_len tokens, and 0.23 refuses to start if that is
# less than one block of a hybrid model's cache.
MIN_BATCH_TOKENS = 4096
# Resizing the built-in sampler's cache copies it and discards the captured graphs, so each of its
# dimensions grows by this factor at least.
CACHE_GROWTH = 1.5


class _Batch(NamedTuple):
    prompts: int
    size: int
    """The samples of each prompt."""
    max_new_tokens: int


@dataclass(frozen=True)
class SamplerMemory:
    """Gives the sampler's sizes in bytes, on one of its devices."""

    recipe: Recipe
    model: Dimensions
    width: int
    """The bytes of the dtype that the model computes in."""
    device_bytes: float

    @cached_property
    def weights(self) -> float:
        """A share of each weight, but whole routers, and at least one head of keys and values."""
        model, tp = self.model, self.recipe.rollout.tp
        routers = model.layers * model.experts * model.hidden
        keys = model.hidden * model.cache_values(1)
        divided = (model.parameters - routers - keys) / tp
        return self.width * (divided + routers + model.hidden * model.cache_values(tp))

    @property
    def state(self) -> float:
        """The recurrent state of one sample, which is the same at any length."""
        model, rollout = self.model, self.recipe.rollout
        # The built-in sampler's convolutions keep one input more than vLLM's.
        more = (rollout.engine != "vllm") * model.recurrent_layers * model.convolution_channels
        return (model.state_bytes(self.width) + self.width * more) / rollout.tp

    @property
    def least_cache(self) -> float:
        """The cache that one sample of the greatest length needs."""
        if self.recipe.rollout.engine == "vllm":
            return self._longest * self._token_bytes + self.state
        return (self._longest - 1) * self._token_bytes + 2 * self.state

    @cached_property
    def cache(self) -> float:
        """The size of the cache. vLLM takes all its share, the built-in sampler what it needs."""
        rollout = self.recipe.rollout
        if rollout.engine == "vllm":
            return max(rollout.memory_fraction * self.device_bytes - self.weights, self.least_cache)
        dynamic = getattr(self.recipe.algorithm, "dynamic_sampling", None)
        rounds = dynamic.max_rounds if dynamic else 1
        shares_prompts = not (self.recipe.agent.is_set or rollout.max_staleness)
        needs = self._groups_cache if shares_prompts else self._episodes_cache
        wanted = max(needs(batch, rounds) for batch in self._batches)
        return min(rollout.cache_gib * 2**30, wanted)

    @property
    def full_cache(self) -> float:
        """The cache with which vLLM runs all of a replica's samples at once, at full length."""
        return max(batch.prompts * batch.size for batch in self._batches) * self.least_cache

    @property
    def max_states(self) -> int | None:
        """How many samples' recurrent states vLLM's cache holds; None if the model has none.

        vLLM refuses a `max_num_seqs` above its cache's count of blocks. A state takes at least
        one block, so this number is safe.
        """
        if not self.state:
            return None
        share = self.recipe.rollout.memory_fraction * self.device_bytes
        # The margin is for vLLM's activations and graphs, which come out of the same share.
        room = self._given("kv_cache_memory_bytes") or (1 - MARGIN) * share - self.weights
        return max(int(room // self.state), 1)

    @property
    def max_num_seqs(self) -> int:
        """Returns the recipe's value, or else as many of a replica's samples as have room.

        Further samples wait in vLLM's queue.
        """
        samples = max(batch.prompts * batch.size for batch in self._batches)
        wanted = max(samples, math.ceil(MIN_BATCH_TOKENS / self._longest))
        limits = (MAX_SEQUENCES, self.max_states, self._given("max_num_batched_tokens"))
        return self._given("max_num_seqs") or min(wanted, *filter(None, limits))

    @cached_property
    def _batches(self) -> list[_Batch]:
        """What one engine gets at once: a step's groups, or those of a validation set.

        Each further round of dynamic sampling is a batch like the step's first.
        """
        recipe, placement = self.recipe, Placement.of(self.recipe)
        engines = max(placement.sampler_devices // recipe.rollout.tp, 1)
        batches = [(recipe.max_rows_in_flight, recipe.rollout)]
        batches += [(each.validation.rows, each.rollout) for each in recipe.for_validation.values()]
        return [
            _Batch(math.ceil(prompts / engines), keys.samples_per_prompt, keys.max_new_tokens)
            for prompts, keys in batches
        ]

    @cached_property
    def _longest(self) -> int:
        return self.recipe.longest_sequence

    @property
    def _token_bytes(self) -> int:
        return self.width * self.model.cache_values(self.recipe.rollout.tp)

    def _groups_cache(self, batch: _Batch, rounds: int) -> float:
        """Returns the cache of these groups. Each shares its prompt's keys, but not its state."""
        prompts, size, new_tokens = batch
        own_tokens = new_tokens - 1  # the last token is never read
        tokens = self.recipe.data.max_prompt_tokens + size * own_tokens
        in_use = prompts * (tokens * self._token_bytes + (1 + size) * self.state)
        # Each round leaves a copy of its cache as prefixes, with a state where two prompts part.
        return (1 + rounds) * in_use + rounds * prompts * self.state

    def _episodes_cache(self, batch: _Batch, rounds: int) -> float:
        """Returns the cache of episodes whose later turns, or paused samples, are new prompts."""
        tokens = CACHE_GROWTH * (self._longest + batch.max_new_tokens)
        in_use = CACHE_GROWTH * (tokens * self._token_bytes + 2 * self.state)
        # The prefixes have a state before and after each turn, and one where two episodes part.
        states = 2 * (self.recipe.agent.max_turns if self.recipe.agent.is_set else 1) + 1
        kept = self._longest * self._token_bytes + states * self.state
        return batch.prompts * batch.size * (in_use + rounds * kept)

    def _given(self, argument: str) -> int | None:
        value = self.recipe.rollout.vllm_arguments.get(argument)
        return value if isinstance(value, int) else None  # vLLM itself refuses what is no number
