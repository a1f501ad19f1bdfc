"""Rejection sampling with SFT: sample several answers, and imitate only the right ones.

The data is a list of dicts, and the reward is a function of this script.

python examples/rejection_sampling.py [key=value ...]
"""

import sys

import galley

rows = [{"prompt": f"Last digit of {n}?", "answer": str(n % 10)} for n in range(100, 1000)]


def starts_with_answer(response, row):
    return float(response.startswith(row["answer"]))


def train_step(session):
    rollout = session.sample()
    rewards = rollout.rewards.flatten()[rollout.episode_of].tolist()
    accepted = [
        sample for sample, reward in zip(rollout.samples, rewards, strict=True) if reward == 1
    ]
    if accepted:
        tokens = sum(sample.scored_tokens for sample in accepted)
        session.accumulate(accepted, lambda log_probs, _: -log_probs.sum() / tokens)
        session.step()
    return {"accepted": len(accepted)}


recipe = galley.load_recipe("qwen3/tiny", ["run.dir=runs/rejection-sampling", *sys.argv[1:]])
with galley.Session(
    recipe, data=rows[:800], validation=rows[800:], reward=starts_with_answer
) as session:
    session.run(train_step, name="rejection-sampling")
