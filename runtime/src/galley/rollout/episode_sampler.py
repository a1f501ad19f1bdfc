"""The sampler as one episode sees it: it keeps to the episode's limits, and records each turn."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from galley.errors import InputError
from galley.model.chat import Chat, ParsedTurn
from galley.model.chat_template import Arguments, Messages
from galley.model.tokenizer import ChatTokenizer
from galley.rollout.clock import Clock
from galley.rollout.sequences import Sequences, without_routes
from galley.sampler.base import RequestGroup, Sampler, SamplingParams, Trajectory
from galley.seeds import derive_seed


class LimitReached(Exception):
    """The episode has used up its turns or its tokens."""

    def __init__(self, key: str, detail: str = "") -> None:
        super().__init__(f"The episode has reached its limit, agent.{key}.{detail}")

    @staticmethod
    def key_in(text: str) -> str | None:
        """Returns the limit's key if a text, such as a client's error, quotes this message."""
        match = re.search(r"The episode has reached its limit, agent\.(\w+)", text)
        return match[1] if match else None


@dataclass(frozen=True)
class Limits:
    turns: int
    tokens: int
    """Limits all that follows the first prompt."""
    context_tokens: int
    """Limits each sequence, with its prompt."""
    seconds: float
    vocabulary: int
    stall_seconds: float = 0.0
    """Limits how long a replica waits for its episodes' next turns in a rollout."""


@dataclass(frozen=True)
class Turn:
    parsed: ParsedTurn
    trajectory: Trajectory
    messages: Messages = ()
    """The conversation that the turn answers. A request in tokens has none."""
    opens_thinking: bool = False


class EpisodeSampler:
    """Samples and records one episode's turns, on the sampler's loop. Requests may overlap."""

    def __init__(
        self,
        sampler: Sampler,
        tokenizer: ChatTokenizer,
        limits: Limits,
        params: SamplingParams,
        group: RequestGroup,
        seed: int,
    ) -> None:
        self._sampler, self._limits, self._group = sampler, limits, group
        self._chat, self._requests = Chat(tokenizer), 0
        self.tokenizer, self.params, self.seed = tokenizer, params, seed
        self.context_tokens = limits.context_tokens
        self.clock, self.sequences = Clock(limits.seconds), Sequences()
        self.turns: list[Turn] = []
        self.limit: str | None = None
        """The key of `agent` whose limit the episode has run into."""
        self.error: Exception | None = None
        """The sampler's own failure. It must end the run, even if a program has caught it."""

    def lockstep(self) -> AbstractContextManager[None]:
        """Tells the sampler that a further request may follow each reply, until the block ends."""
        return self._sampler.lockstep(self, self._group, self._limits.stall_seconds)

    def check_limits(self, turns: int = 1) -> None:
        """Raises LimitReached unless so many more turns may follow, whatever their prompts."""
        if turns > self._limits.turns:
            raise InputError(f"n={turns} is above agent.max_turns, and each choice is a turn.")
        if turns > (left := self._limits.turns - self._requests):
            detail = f" n={turns} asks for more than the {left} left." if left else ""
            raise self._reached("max_turns", detail)
        if self.sequences.response_tokens >= self._limits.tokens:
            raise self._reached("max_tokens")
        if self.clock.seconds_left <= 0:
            raise self._reached("timeout_seconds")

    async def chat(
        self,
        messages: Messages,
        arguments: Arguments,
        *,
        max_new_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Turn:
        """Samples the assistant's next turn. `arguments` are those of the chat template."""
        context = self._chat.context(messages, arguments)
        trajectory = await self._sample(context.tokens, max_new_tokens, stop)
        parsed = self._chat.read(context, trajectory.response.tolist(), stop)
        self.turns.append(turn := Turn(parsed, trajectory, [*messages], context.opens_thinking))
        return turn

    async def sample(
        self, tokens: Sequence[int], *, max_new_tokens: int | None = None, stop: Sequence[str] = ()
    ) -> Trajectory:
        """Samples a continuation of token ids."""
        if not (tokens and 0 <= min(tokens) <= max(tokens) < self._limits.vocabulary):
            raise InputError(f"A prompt is token ids from 0 to {self._limits.vocabulary - 1}.")
        trajectory = await self._sample(tuple(tokens), max_new_tokens, stop)
        reply, tokenizer = trajectory.response, self.tokenizer
        text = tokenizer.decode(reply[:-1] if reply[-1] in self.params.stop_ids else reply)
        opens = tokenizer.renderer.opens_thinking(tokenizer.decode(tokens[-16:]))
        parsed = ParsedTurn({"role": "assistant", "content": text}, [], text)
        self.turns.append(Turn(parsed, trajectory, opens_thinking=opens))
        return trajectory

    async def _sample(
        self, prompt: tuple[int, ...], max_new_tokens: int | None, stop: Sequence[str]
    ) -> Trajectory:
        self.check_limits()
        used = self.sequences.response_tokens + self.sequences.added_by(prompt)
        room = min(self._limits.tokens - used, self.context_tokens - len(prompt))
        if room < 1:
            raise self._reached("max_tokens")
        length = min(room, self.params.max_new_tokens, max_new_tokens or room)
        params = self.params  # requests that share this object are pickled faster
        if stop or length < params.max_new_tokens:
            params = replace(params, max_new_tokens=length, stop=(*params.stop, *stop))
        seed = derive_seed(self.seed, self._requests) if self._requests else self.seed
        self._requests += 1
        self.limit = None  # a program may go on with a smaller request after one was refused
        routes = self.sequences.routes_before(prompt)
        try:
            with self.clock.paused():
                trajectory = await self._sampler.sample(
                    prompt, params, seed=seed, group=self._group, episode=self, routes=routes
                )
        except Exception as error:
            self.error = error
            raise
        self.sequences.add(trajectory)
        return without_routes(trajectory)  # or each turn would keep a copy of its context's

    def _reached(self, key: str, detail: str = "") -> LimitReached:
        self.limit = key
        return LimitReached(key, detail)
