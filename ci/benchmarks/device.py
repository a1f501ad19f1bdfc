"""A GRPO step of a Qwen3-0.6B-shaped model on the platform at hand. It needs no network."""

import argparse
import json
import random
import string
import tempfile
from pathlib import Path
from statistics import median

import galley


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    with tempfile.TemporaryDirectory() as scratch:
        prompts, letters = Path(scratch, "prompts.jsonl"), random.Random(0)
        texts = ("".join(letters.choices(string.ascii_lowercase, k=256)) for _ in range(128))
        prompts.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
        keys = [
            "model.trim={layers: 28, params: null}",
            f"data={{train: {prompts}, validation: null}}",
            "reward.function=hashed",
            "rollout={prompts_per_step: 16, samples_per_prompt: 8, max_new_tokens: 256}",
            "rollout.cache_gib=8",
            "trainer.tokens_per_microbatch=16384",
            "optimizer.lr=1e-6",
            "checkpoint.every=null",
            f"run={{steps: 4, dir: {scratch}/run}}",
            *parser.parse_args().overrides,
        ]
        _, *steps = galley.train(galley.load_recipe("qwen3/tiny", keys)).metrics  # one warms up
    for name in sorted(
        name for name in steps[0] if name.startswith(("time/", "memory/", "speed/"))
    ):
        print(f"{name:32}{median(step[name] for step in steps):10.3g}")


if __name__ == "__main__":
    main()
