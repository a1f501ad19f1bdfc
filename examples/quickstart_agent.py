"""Two stages: SFT shows SmolLM2 how to call a calculator, and GRPO teaches it when to.

python examples/quickstart_agent.py [--fresh] [key=value ...]

The stages run in `sft/` and `grpo/` under `run.dir`. SFT takes the seed and the overrides of
`SFT_KEYS`. GRPO takes all but those of `model`, since it starts from the model of SFT.
"""

import sys

import galley

SFT, GRPO = "smollm2/quickstart-agent-sft", "smollm2/quickstart-agent"
SFT_KEYS = (
    *("model", "trainer", "cluster", "checkpoint", "logging", "run.max_"),
    *("data.chat_template", "data.system_prompt"),
)


def main(overrides, fresh):
    run = galley.load_recipe(GRPO, overrides).run  # finds a mistake before SFT starts

    keys = [key for key in overrides if key.startswith(SFT_KEYS)]
    keys += [f"run.seed={run.seed}", f"run.dir={run.dir}/sft"]
    model = galley.train(galley.load_recipe(SFT, keys), fresh=fresh).model_dir

    keys = [key for key in overrides if not key.startswith("model")]
    keys += [f"model.path={model}", f"run.dir={run.dir}/grpo"]
    metrics = galley.train(galley.load_recipe(GRPO, keys), fresh=fresh).metrics

    for title, name, form in (
        ("Held-out accuracy, greedy", "val/accuracy", ".0%"),
        ("Accuracy of a step's samples", "train/accuracy", ".0%"),
        ("Tool calls for each sample", "train/tool_calls", ".2f"),
    ):
        if values := [step[name] for step in metrics if name in step]:
            print(f"{title}: {values[0]:{form}} after SFT, {values[-1]:{form}} after GRPO")


if __name__ == "__main__":
    try:
        main([word for word in sys.argv[1:] if word != "--fresh"], "--fresh" in sys.argv)
    except (galley.InputError, galley.RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, galley.InputError) else 1)
