"""A scorer without a run around it."""

import asyncio
import math
from contextlib import closing, contextmanager

from galley.data.encoding import Prompt
from galley.family import Renderer
from galley.recipe.reward import Reward
from galley.rewards.scorer import Completion, Scorer
from support.runs import REWARDS


def own(name):
    return REWARDS.partition("=")[2] + name


def prompts_of(rows):
    return [Prompt((1,), "", row, f"row {index}") for index, row in enumerate(rows)]


@contextmanager
def started(**settings):
    with closing(Scorer(Reward.model_validate({"workers": 1, **settings}))) as scorer:
        scorer.start()
        yield scorer


def score_groups(scorer, completions, renderer=None, group_size=1):
    """Scores one group after another's completions, as a rollout would."""
    completions = list(completions)

    async def score_all():
        starts = range(0, len(completions), group_size)
        groups = ([asyncio.sleep(0, c) for c in completions[n : n + group_size]] for n in starts)
        return await asyncio.gather(*(scorer.score(g, renderer or Renderer()) for g in groups))

    results = [result for group in asyncio.run(score_all()) for result in group]
    scorer.watch_failures([(c.prompt, r) for c, r in zip(completions, results, strict=True)])
    return results


def score(responses, row=None, **settings):
    prompts = prompts_of(row if isinstance(row, list) else [row or {}] * len(responses))
    with started(**settings) as scorer:
        return score_groups(scorer, map(Completion, prompts, responses))


def totals(results):
    return [None if math.isnan(result.total) else result.total for result in results]


def check(reward, response, right, wrong, **row):
    """Asserts that a response scores 1 against the right references and 0 against the wrong."""
    scores = {answer: reward(response, {**row, "answer": answer}) for answer in right + wrong}
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0), response
