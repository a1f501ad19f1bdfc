"""Scores responses with a recipe's rewards."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from galley.data.encoding import Prompt
from galley.errors import InputError
from galley.family import Renderer
from galley.recipe.reward import DEFAULT_FUNCTION, Reward, RewardTerm
from galley.rewards.agent_result import AgentResult, AgentScoring, conversation
from galley.rewards.failures import FailureMonitor
from galley.rewards.loading import Call, TrainerState
from galley.rewards.pool import RewardPool
from galley.rewards.references import check_reference, reference_as_response
from galley.rewards.results import UNFINISHED, RewardResult

logger = logging.getLogger(__name__)

# These built-in rewards judge what the reply says, without its thinking, against a reference.
ANSWER_REWARDS = ("math_answer", "exact_match", "multiple_choice")
MAX_REFERENCES_SCORED = 500
OPTIONAL_HINT = " This reward is only logged, so reward.function=null trains without it."
ENVIRONMENT_HINT = " reward.function=null leaves the scoring to the environment."
NO_AGENT_SCORING = AgentScoring()
NOT_TRAINING = TrainerState()
# A call's future, and the place of one answer in the list that it will hold.
Pending = tuple[Future[list[RewardResult]], int]
Calls = dict[int, Pending]  # by the number of the reward's term


class Completion(NamedTuple):
    """A sampled response, as the scorer needs it."""

    prompt: Prompt
    text: str
    stopped: bool = True
    """False if a limit cut the response or its episode off."""
    token_ids: Sequence[NDArray[np.int64]] = ()
    """The response's tokens, in one array for each of its sequences."""
    agent: AgentResult | None = None

    @property
    def agent_reward(self) -> RewardResult | None:
        return self.agent.reward if self.agent else None

    @property
    def has_failed(self) -> bool:
        """True if the agent broke down, so that no reward can judge the episode."""
        return bool(self.agent_reward and self.agent_reward.agent_failed)

    @property
    def messages(self) -> list[dict[str, Any]]:
        return conversation(self.prompt.messages, self.text, self.agent)


class Scorer:
    def __init__(
        self,
        settings: Reward,
        pickled: bytes | None = None,
        agent: AgentScoring = NO_AGENT_SCORING,
        *,
        is_optional: bool = False,
    ) -> None:
        """Starts no process yet. `pickled` holds the functions passed as `reward=`.

        With `is_optional`, the default reward skips rows without an answer, and `null` is none.
        """
        self.is_optional = is_optional
        self._settings, self._terms, self._pickled = settings, settings.terms, pickled
        self.agent_scoring = agent
        self._always_called = range(1 if agent.replaces_function else 0, len(self._terms))
        """These terms are called whether or not the agent gives a reward."""
        self._pool: RewardPool | None = None
        self._failures = FailureMonitor(settings.max_failure_rate, expects_rewards=not is_optional)
        self._columns: dict[str, None] = {}
        self.lowest_reward = math.inf
        """The lowest reward of a training answer so far. Whoever trains keeps it up to date."""

    def start(self) -> None:
        """Loads the functions, so that a fault in one shows before any model is loaded."""
        self._pool = self._pool or RewardPool(self._settings, self._pickled)

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    @property
    def files(self) -> list[Path]:
        """The rewards' own files, and the local modules that they import as they load."""
        return self._pool.loaded.files if self._pool else []

    @property
    def takes_environments(self) -> bool:
        return bool(self._pool and self._pool.loaded.environment_terms)

    def refuse_rewards_of_environments(self) -> None:
        """Raises InputError for a reward that needs `environments`, unless a column gives them."""
        terms = self._pool.loaded.terms_needing_environments if self._pool else ()
        if terms and "environments" not in self._columns:
            raise InputError(
                f"The reward {self._terms[min(terms)].function} needs `environments`, but the "
                "recipe sets no agent.environment."
            )

    def check(self, prompt: Prompt) -> None:
        """Raises InputError for a row whose reference a built-in reward will need to read."""
        self._check(prompt, self._applying(self._always_called, prompt))

    def _check(self, prompt: Prompt, terms: Iterable[int]) -> None:
        self._columns |= dict.fromkeys(prompt.row)
        for term in () if prompt.samples else terms:
            try:
                check_reference(self._terms[term].function, prompt.row)
            except InputError as error:
                hint = ENVIRONMENT_HINT if self.agent_scoring.added and not term else ""
                if self.is_optional and not (term or hint):
                    hint = OPTIONAL_HINT
                raise InputError(f"{prompt.where}: {error}{hint}") from None

    async def score(
        self,
        group: Sequence[Awaitable[Completion]],
        renderer: Renderer,
        trainer_state: TrainerState = NOT_TRAINING,
    ) -> list[RewardResult]:
        """Returns the rewards of one prompt's completions. Each is scored as soon as it arrives."""
        assert self._pool is not None

        async def begin(arriving: Awaitable[Completion]) -> tuple[Completion, Calls | None]:
            completion = await arriving
            return completion, self._submit(completion, renderer)

        begun = await asyncio.gather(*map(begin, group))
        members = [(completion, calls) for completion, calls in begun if not completion.has_failed]
        for index in self._pool.loaded.group_terms:
            if any(calls is not None and index in self._terms_for(c) for c, calls in members):
                future = self._submit_group(index, [c for c, _ in members], trainer_state)
                for position, (_, calls) in enumerate(members):
                    if calls is not None:
                        calls[index] = future, position
        futures = {future for _, calls in begun for future, _ in (calls or {}).values()}
        await asyncio.gather(*map(asyncio.wrap_future, futures), return_exceptions=True)
        return [self._result(completion, calls) for completion, calls in begun]

    def watch_failures(self, batch: Sequence[tuple[Prompt, RewardResult]]) -> None:
        """Warns of a rollout's failed rewards, and raises InputError if they are too many."""
        self._failures.record([(p.where, r) for p, r in batch if r is not UNFINISHED])

    def _result(self, completion: Completion, calls: Calls | None) -> RewardResult:
        if completion.agent_reward and completion.has_failed:
            return completion.agent_reward
        return UNFINISHED if calls is None else self._combine(completion, calls)

    def _terms_for(self, completion: Completion) -> range:
        terms = self._always_called if completion.agent_reward else range(len(self._terms))
        return self._applying(terms, completion.prompt)

    def _applying(self, terms: range, prompt: Prompt) -> range:
        """Returns these terms, without an optional `reward.function` that has nothing to score."""
        function, has_answer = self._settings.function, prompt.row.get("answer") is not None
        is_idle = function is None or (function == DEFAULT_FUNCTION and not has_answer)
        return range(1, terms.stop) if self.is_optional and is_idle else terms

    def _submit(self, completion: Completion, renderer: Renderer) -> Calls | None:
        """Calls the rewards that score one response. Returns None if it is not to be scored."""
        assert self._pool is not None
        prompt, own, loaded = completion.prompt, completion.agent_reward, self._pool.loaded
        self._check(prompt, terms := self._terms_for(completion))
        if not (terms or own):
            return {}
        opens_thinking = (completion.agent or prompt).opens_thinking
        reply = renderer.parse_reply(completion.text, opens_thinking=opens_thinking)
        is_unfinished = own.is_unfinished if own else reply.is_still_thinking
        is_cut_off = self._settings.require_stop and not completion.stopped
        if is_unfinished or is_cut_off or completion.has_failed:
            return None
        calls = {}
        for index in (index for index in terms if index not in loaded.group_terms):
            text = reply.text if self._terms[index].function in ANSWER_REWARDS else completion.text
            messages = completion.messages if index in loaded.conversation_terms else None
            calls[index] = self._pool.submit(Call(index, prompt.row, [text], messages)), 0
        return calls

    def unfinished_reward(self, lowest: float) -> float:
        """Returns the reward of an unfinished answer, given the lowest one beside it.

        It is NaN while nothing is known of the rewards' range, since any number could be a gain.
        """
        lowest, ceiling = min(lowest, self.lowest_reward), self._settings.failure_score
        is_built_in = all(term.is_built_in for term in self._terms)
        is_range_known = is_built_in and self.agent_scoring == NO_AGENT_SCORING
        if lowest == math.inf and not ceiling and not is_range_known:
            return math.nan
        return min(lowest, ceiling)

    def failing_references(self, prompts: Sequence[Prompt], term: int = 0) -> list[Prompt]:
        """Returns the prompts whose reference, given as the response, does not get full marks."""
        assert self._pool is not None
        futures, prompts = [], [p for p in prompts if term in self._applying(range(term + 1), p)]
        for prompt in prompts:
            self.check(prompt)
            text = reference_as_response(self._terms[term].function, prompt.row)
            own = Completion(prompt, str(prompt.row["answer"]) if text is None else text)
            futures.append(self._submit_group(term, [own], NOT_TRAINING))
        results = [self._wait(p, term, (f, 0)) for p, f in zip(prompts, futures, strict=True)]
        # A reward that does not apply to a row says nothing of its reference.
        return [p for p, r in zip(prompts, results, strict=True) if r.failure or r.correct is False]

    def warn_of_failing_references(self, prompts: Iterable[Prompt]) -> None:
        """Scores a bounded sample of the references against themselves, with built-in rewards."""
        terms = [i for i in self._always_called if self._terms[i].function in ANSWER_REWARDS]
        if not (self._pool and terms):
            return
        distinct: dict[str, Prompt] = {}
        for prompt in prompts:
            distinct.setdefault(repr(prompt.row.get("answer")), prompt)
        sample = list(distinct.values())[:: math.ceil(len(distinct) / MAX_REFERENCES_SCORED) or 1]
        for term in terms:
            if failing := self.failing_references(sample, term):
                logger.warning(
                    "References that do not score 1 against themselves under %s, so that a right "
                    "answer may earn nothing: %d of %d checked (%s).",
                    self._terms[term].function,
                    len(failing),
                    len(sample),
                    "; ".join(f"{p.where}: {p.row.get('answer')!r:.60}" for p in failing[:3]),
                )

    def _submit_group(
        self, term: int, group: Sequence[Completion], trainer_state: TrainerState
    ) -> Future[list[RewardResult]]:
        assert self._pool is not None
        prompt = group[0].prompt
        # In TRL's tables a column that a row lacks holds None.
        absent = self._columns if term in self._pool.loaded.group_terms else {}
        as_messages = prompt.is_conversational or term in self._pool.loaded.message_terms
        call = Call(
            term,
            {**absent, **prompt.row},
            [completion.text for completion in group],
            group[0].messages if term in self._pool.loaded.conversation_terms else None,
            [dict(m) for m in prompt.messages] if as_messages else prompt.question,
            [[token for ids in each.token_ids for token in ids.tolist()] for each in group],
            trainer_state,
            [completion.agent for completion in group if completion.agent],
        )
        return self._pool.submit(call)

    def _wait(self, prompt: Prompt, term: int, pending: Pending) -> RewardResult:
        future, position = pending
        try:
            return future.result()[position]
        except InputError as error:
            function = self._terms[term].function
            raise InputError(f"{prompt.where}: the reward {function} {error}.") from None

    def _combine(self, completion: Completion, calls: Calls) -> RewardResult:
        """Adds up the rewards that apply. If one fails, a sum without it would be a wrong one."""
        prompt, agent = completion.prompt, completion.agent
        scored = [
            (self._terms[i], self._wait(prompt, i, calls[i])) for i in self._terms_for(completion)
        ]
        own = {agent.label: agent.reward} if agent and agent.reward else {}
        if self.agent_scoring.replaces_function:
            scored[:0] = [(_term(label, self._settings.weight), r) for label, r in own.items()]
        # Another environment's reward is listed as one that does not apply.
        scored += [
            (_term(label, 1.0), own.get(label, RewardResult()))
            for label in self.agent_scoring.added
        ]
        if not (results := [result for _, result in scored]):
            return RewardResult()
        for term, result in scored:
            if result.failure:
                # A built-in reward waits for nothing, so only the answer can have made it slow.
                is_models_fault = result.timed_out and term.is_built_in
                return replace(
                    result,
                    failure=f"{term.function} {result.failure}",
                    is_unfinished=is_models_fault,
                    correct=False if is_models_fault else None,
                )
        parts = results[0].parts
        if len(scored) > 1:
            parts = {term.label: result.total for term, result in scored}
            parts |= {f"{t.label}/{k}": v for t, result in scored for k, v in result.parts.items()}
        weighted = [t.weight * result.total for t, result in scored if not math.isnan(result.total)]
        return RewardResult(
            sum(weighted) if weighted else math.nan,
            results[0].correct,
            parts,
            metrics={name: value for result in results for name, value in result.metrics.items()},
            extra={name: value for result in results for name, value in result.extra.items()},
        )


def _term(label: str, weight: float) -> RewardTerm:
    return RewardTerm(function=f"agent:{label}", weight=weight)
