"""Run folders with known content for the report's tests, and a reader of a page's data."""

import base64
import json
import math
import re
import zlib

from galley.journal import append_to_journal

HOSTILE = (
    "</script></div><script>document.title = 'ran'</script><!--"
    "<img src=x onerror=\"document.title='ran'\"><b id=injected>$$x^2$$</b>"
)
STEPS, SPIKE_STEP, BROKEN_STEP = 3000, 1234, 2000
SAMPLED_STEPS = (1, 1500, 3000)
VALIDATED_STEPS = (0, 1500, 3000)


def embedded(page, name):
    (packed,) = re.findall(rf'<script type="application/octet-stream" id="{name}">(.*?)<', page)
    return [json.loads(line) for line in zlib.decompress(base64.b64decode(packed)).splitlines()]


def write_run(folder, recipe=None, **journals):
    folder.mkdir()
    for name, lines in ({"metrics": [{"step": 1, "train/reward": 0.5}]} | journals).items():
        append_to_journal(folder / f"{name}.jsonl", lines)
    if recipe is not None:
        (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder


def sample(step, group, response, reward, split="train", set_name=None, **fields):
    return {
        "step": step,
        "split": split,
        "set": set_name,
        "source": "sums.csv",
        "row": group,
        "group": group,
        "prompt": f"What is {group} + {group}?",
        "answer": 2 * group,
        "response": response,
        "reward": reward,
        "reward_parts": {"exact": reward},
        "correct": reward == 1,
        "advantage": reward - 0.5 if split == "train" else None,
        "response_tokens": len(response),
        "stop_reason": "stop",
        "failure": None,
        "extra": {},
    } | fields


def reward_at(step):
    return step / 4000 + 0.1 * (step % 2)


def metrics_of_a_run():
    """Yields steps with one spike, one gradient that is not finite, and answers cut off late."""
    for step in range(STEPS + 1):
        line = {"step": step}
        if step:
            line |= {
                "train/reward": reward_at(step),
                "train/grad_norm": {SPIKE_STEP: 87.65432, BROKEN_STEP: math.nan}.get(step, 1.0),
                "train/truncated": 0.9 * (step > 2900),
                f"train/reward/{HOSTILE}": 0.5,
                "time/step": 5.0,
                "time/rollout": 3.0,
                "time/sync": 1.0,
            }
        if step in VALIDATED_STEPS:
            for name, level in {"accuracy": 0.2, "pass@2": 0.3, "pass@4": 0.4}.items():
                for edge, offset in {"": 0, "_low": -0.1, "_high": 0.1}.items():
                    line[f"val/quiz/{name}{edge}"] = level + offset + step / 10_000
        yield line


def samples_of_a_run():
    for step in VALIDATED_STEPS:
        for row in range(3):
            # Row 1 is learnt, row 2 is forgotten, and row 0 is never solved.
            reward = [0, step > 0, step < STEPS][row] * 1.0
            for draw in range(2):
                line = sample(step, row, f"try {draw} at {step}", reward, "val", "quiz")
                # The run began under an earlier release, which recorded no rows.
                yield {k: v for k, v in line.items() if step or k not in ("set", "source", "row")}
    for step in SAMPLED_STEPS:
        yield sample(step, 0, f"It is 0, says step {step}.", 1.0)
        yield sample(step, 0, "Perhaps a (banana)?" if step == 1 else "No idea.", 0.0)
        yield sample(step, 1, "start " + "long" * 400 + " end", 0.25, stop_reason="length")
        yield sample(step, 1, "", math.nan, failure="the reward timed out", correct=None)
        texts = dict.fromkeys(("prompt", "answer", "source", "failure"), HOSTILE)
        yield sample(
            step, 2, HOSTILE, 0.0, **texts, reward_parts={HOSTILE: 0}, extra={"a": HOSTILE}
        )


def episode():
    call = {"type": "function", "function": {"name": "look", "arguments": {"at": HOSTILE}}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "é"}]},
        {"role": "assistant", "content": None, "reasoning_content": HOSTILE, "tool_calls": [call]},
        {"role": "tool", "name": HOSTILE, "content": "<mark>seen</mark>"},
        {"role": "assistant", "content": "done", "tool_calls": None},
    ]
    texts = ["schemas", HOSTILE, "\n<mark>seen</mark>", "\ndone"]
    runs = [{"text": text, "trained": place % 2 == 1} for place, text in enumerate(texts)]
    return sample(1, 0, "done", 1.0, messages=messages, sequences=[runs[:2], runs[2:]])


def timeline_of_a_run():
    for step in range(1, 21):
        lanes = {"sampler": [["generate", 0, 3]], "trainer": [["update", 3, 4], [HOSTILE, 4, 5]]}
        yield {"step": step, "start": 100.0 * step, "seconds": 5.0, **lanes}
