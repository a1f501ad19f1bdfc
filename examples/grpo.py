"""GRPO written out by hand. If every answer has a reward, its gradient is the built-in GRPO's.

python examples/grpo.py [key=value ...]
"""

import sys

import galley


def train_step(session):
    rollout = session.sample()  # a group of scored answers for each of the next prompts
    rewards = rollout.rewards  # [prompts, samples for each prompt], NaN where there is none
    centred = (rewards - rewards.nanmean(1, keepdim=True)).nan_to_num()
    advantages = centred / (centred.std(1, keepdim=True) + 1e-6)
    tokens = sum(sample.scored_tokens for sample in rollout.samples)

    def loss(log_probs, advantage):
        # This runs on the ranks, once for each sample, and Galley adds the results up. Dividing
        # by the whole batch's tokens makes the sum the same in every parallel layout.
        ratio = (log_probs - log_probs.detach()).exp()
        return -(advantage * ratio).sum() / tokens

    per_sample = advantages.flatten()[rollout.episode_of]
    session.log_advantages(rollout.samples, per_sample)  # for samples.jsonl and the report
    session.accumulate(rollout.samples, loss, per_sample)
    session.step()
    return {"largest_advantage": advantages.max()}  # logged as train/largest_advantage


recipe = galley.load_recipe("qwen3/tiny", ["run.dir=runs/grpo-by-hand", *sys.argv[1:]])
with galley.Session(recipe) as session:
    session.run(train_step, name="grpo-by-hand")
