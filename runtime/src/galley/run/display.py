"""Shows a run's progress: a live bar on a terminal, and plain lines in a pipe."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from galley.credentials import redacted
from galley.journal import read_journal
from galley.run.folder import RunFolder

SAMPLE_CHARACTERS = 300
FAILURES = ("errors", "timeouts")


class Display(logging.Handler):
    """Prints progress, and also the runtime's warnings, so that they do not tear the bar."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = Progress(
            BarColumn(bar_width=16),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
        )
        self._task = self._bar.add_task("starting", total=None)
        self._accuracy: float | None = None
        self._first: tuple[int, float] | None = None

    def __enter__(self) -> Self:
        logging.getLogger("galley").addHandler(self)
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        logging.getLogger("galley").removeHandler(self)
        if self._console.is_terminal:
            self._bar.stop()

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(redacted(f"Warning: {record.getMessage()}"), style="yellow")

    def say(self, message: str) -> None:
        self._console.print(redacted(message))

    def show_step(self, step: int, steps: int, metrics: Mapping[str, float]) -> None:
        self._accuracy = metrics.get("val/accuracy", self._accuracy)
        self._first = self._first or (step, time.monotonic())
        parts = [f"step {step}/{steps}"]
        if "train/reward" in metrics:
            parts.append(f"reward {metrics['train/reward']:.3f}")
        if "train/teacher_kl" in metrics:
            parts.append(f"KL to the teacher {metrics['train/teacher_kl']:.3f}")
        elif "train/loss" in metrics and "train/reward" not in metrics:
            parts.append(f"loss {metrics['train/loss']:.3f}")
        if "val/loss" in metrics:
            parts.append(f"held-out loss {metrics['val/loss']:.3f}")
        live = self._console.is_terminal
        if "val/accuracy" in metrics or (live and self._accuracy is not None):
            parts.append(f"accuracy {self._accuracy:.1%}")
        if "time/step" in metrics:
            first_step, since = self._first
            pace = (time.monotonic() - since) / (step - first_step) if step > first_step else None
            left = timedelta(seconds=round((pace or metrics["time/step"]) * (steps - step)))
            parts += [f"{metrics['time/step']:.1f} s/step", f"{left} left"]
        line = "  ".join(parts)
        self._bar.update(self._task, description=line, completed=step, total=steps)
        if not live or "time/validation" in metrics:
            self.say(line)

    def show_summary(self, folder: RunFolder) -> None:
        history = read_journal(folder.metrics_file)
        self.say("")
        for name, label, form in (
            ("val/accuracy", "Held-out accuracy", ".1%"),
            ("val/loss", "Held-out loss", ".3f"),
            ("train/reward", "Training reward", ".3f"),
            ("train/teacher_kl", "KL to the teacher", ".3f"),
        ):
            if rows := [row for row in history if name in row]:
                ends = (f"{row[name]:{form}} (step {row['step']})" for row in (rows[0], rows[-1]))
                self.say(f"{label}: {' -> '.join(ends)}")
        trained = [row for row in history if "train/grad_norm" in row]
        if trained and not any(row["train/grad_norm"] for row in trained):
            self.say("No step had a gradient, so the model has learnt nothing.")
        failed = sum(row.get(f"train/reward_{kind}", 0) for row in history for kind in FAILURES)
        if failed:
            self.say(f"A reward raised, crashed or ran out of time on {failed} training answers.")
        last = trained[-1] if trained else {}
        if (unfinished := last.get("train/unfinished", 0)) > 0.5:
            self.say(f"{unfinished:.0%} of the last step's answers were unfinished, so not scored.")
        if last.get("train/truncated", 0) > 0.5 and folder.read_recipe().rollout.max_new_tokens > 1:
            keys = "rollout.max_new_tokens" + ", or limit of the agent," * ("train/turns" in last)
            self.say(
                f"{last['train/truncated']:.0%} of the last step's answers were cut off. "
                f"A larger {keys} gives them room."
            )
        self._show_sample(read_journal(folder.samples_file))
        self.say(f"Model: {folder.model}")
        if folder.adapter.is_dir():
            self.say(f"Adapter: {folder.adapter}")

    def _show_sample(self, samples: Sequence[Mapping[str, Any]]) -> None:
        """Shows one prompt's first and last answers. It picks by position, never by reward."""
        if not samples:
            return
        chosen = next((sample for sample in samples if sample["split"] == "val"), samples[-1])
        answers = [sample for sample in samples if sample["prompt"] == chosen["prompt"]]
        self.say(f"Sample prompt: {_shorten(chosen['prompt'])}")
        for sample in {answer["step"]: answer for answer in (answers[0], answers[-1])}.values():
            response = _shorten(sample["response"])
            reward = "" if math.isnan(sample["reward"]) else f", reward {sample['reward']:g}"
            self.say(f"  step {sample['step']}{reward}: {response}")


def _shorten(text: str) -> str:
    return repr(text if len(text) <= SAMPLE_CHARACTERS else text[:SAMPLE_CHARACTERS] + "...")
