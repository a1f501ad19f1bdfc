"""An endless, repeatable order of training prompts."""

import numpy as np

from galley.data.prompts import Prompt, PromptSet, permutation
from galley.errors import InputError


class PromptStream:
    def __init__(self, prompts: PromptSet, seed: int) -> None:
        self._prompts, self._seed = prompts, seed
        self._order, self._order_epoch = np.arange(len(prompts)), -1
        self.position = 0
        """Rows read so far: all that a checkpoint needs."""
        self.dropped = 0

    @property
    def epochs(self) -> float:
        return self.position / len(self._prompts)

    def take(self, count: int) -> list[Prompt]:
        return [self._next() for _ in range(count)]

    def _next(self) -> Prompt:
        # Twice the rows hold a whole pass, wherever the search begins.
        for _ in range(2 * len(self._prompts)):
            epoch, offset = divmod(self.position, len(self._prompts))
            if self._prompts.settings.shuffle and epoch != self._order_epoch:
                self._order = permutation(len(self._prompts), self._seed, "epoch", epoch)
                self._order_epoch = epoch
            prompt = self._prompts[self._order[offset]]
            self.position += 1
            if self._prompts.fits(prompt):
                return prompt
            self.dropped += 1
        limit = self._prompts.settings.max_prompt_tokens
        raise InputError(f"Every training row is longer than data.max_prompt_tokens={limit}.")
