"""Compares the quickstart with and without LoRA, for what it learns and for its memory."""

from statistics import fmean

from staleness import train

SEEDS = 3


def compare_lora() -> None:
    for recipe in ("smollm2/quickstart", "smollm2/quickstart-lora"):
        ends = [train(recipe, f"run.seed={seed}")[-1] for seed in range(SEEDS)]
        accuracies = [100 * end["val/accuracy"] for end in ends]
        peaks = ", ".join(f"{end['memory/peak_gib']:.2f}" for end in ends)
        print(
            f"  {recipe}: held-out accuracy {fmean(accuracies):.1f}% "
            f"({', '.join(f'{each:.0f}' for each in accuracies)}), peak memory {peaks} GiB",
            flush=True,
        )
