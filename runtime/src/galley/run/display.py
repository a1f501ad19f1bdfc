"""Shows a run's progress: a live bar on a terminal, and plain lines in a pipe."""

import logging
import textwrap
import time
from collections.abc import Iterable, Mapping
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn
from rich.table import Column

from galley.credentials import redacted
from galley.journal import read_journal
from galley.ops.report.diagnoses import Diagnoser, Diagnosis, diagnose
from galley.run.folder import RunFolder
from galley.run.progress_lines import result_lines, step_line, validation_lines
from galley.run.summary_sample import example_lines

BAR_COLUMNS, TEXT_COLUMNS = 16, 100


class Display(logging.Handler):
    """Prints progress, and also the runtime's warnings, so that they do not tear the bar."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._text = TextColumn("{task.description}", markup=False, table_column=Column())
        self._bar = Progress(*self._columns(""), console=self._console, transient=True)
        self._task = self._bar.add_task("starting", total=None)
        self._first: tuple[int, float] | None = None
        self._diagnoser: Diagnoser | None = None
        self._shown_titles: set[str] = set()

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

    def watch_for_faults(
        self, recipe: Mapping[str, Any], steps_done: Iterable[Mapping[str, Any]]
    ) -> None:
        """Has `show_step` print each diagnosis once, when it first holds."""
        self._diagnoser = Diagnoser(recipe)
        for step in steps_done:
            self._diagnoser.add(step)

    def show_step(self, step: int, steps: int, metrics: Mapping[str, float]) -> None:
        self._first = first_step, since = self._first or (step, time.monotonic())
        if "time/step" in metrics:
            # The pace so far includes validations and saves, which one step's time does not.
            done = step - first_step
            pace = (time.monotonic() - since) / done if done > 0 else metrics["time/step"]
            line = step_line(step, steps, metrics, seconds_left=pace * (steps - step))
            self._bar.columns = self._columns(line)
            self._bar.update(self._task, description=line, completed=step, total=steps)
            if not self._console.is_terminal or "time/validation" in metrics:
                self.say(line)
        for line in validation_lines(metrics):
            self.say(f"step {step}/{steps}  {line}")
        if self._diagnoser:
            self._diagnoser.add({"step": step, **metrics})
            for diagnosis in self._diagnoser.diagnoses:
                if diagnosis.is_current and diagnosis.title not in self._shown_titles:
                    self._shown_titles.add(diagnosis.title)
                    self._show_diagnosis("Diagnosis", diagnosis)

    def show_summary(self, folder: RunFolder, recipe: Mapping[str, Any]) -> None:
        history = read_journal(folder.metrics_file)
        for line in ("", *result_lines(history), *example_lines(folder.samples_file)):
            self.say(line)
        for diagnosis in diagnose(history, recipe):
            if diagnosis.is_current:
                self._show_diagnosis(f"Since step {diagnosis.first_step}", diagnosis)
        if folder.report_file.is_file():
            self.say(f"Report: {folder.report_file}")
        self.say(f"Model: {folder.model}")
        if folder.adapter.is_dir():
            self.say(f"Adapter: {folder.adapter}")

    def _columns(self, line: str) -> tuple[ProgressColumn, ...]:
        """Gives the bar only the room that the line leaves."""
        room = min(self._console.width - len(line) - 1, BAR_COLUMNS)
        return (BarColumn(bar_width=room), self._text) if room > 0 else (self._text,)

    def _show_diagnosis(self, label: str, diagnosis: Diagnosis) -> None:
        self._console.print(f"{label}: {diagnosis.title}.", style="yellow")
        width = min(self._console.width, TEXT_COLUMNS)
        wrapper = textwrap.TextWrapper(
            width, "  ", "  ", break_long_words=False, break_on_hyphens=False
        )
        for paragraph in (diagnosis.evidence, diagnosis.advice):
            self.say(wrapper.fill(paragraph))
