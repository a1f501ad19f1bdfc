"""Times the report of a long run, whose journals are made up but as large as a real one's."""

import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from galley.errors import InputError
from galley.journal import append_to_journal
from galley.ops.report.layout import HEADLINE

STEPS, METRICS, GROUP_SIZE, WORDS_A_SAMPLE = 10_000, 50, 8, 170
VALIDATE_EVERY, VALIDATION_PROMPTS = 50, 8
REPEATS = 3
OFFLINE_FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic", "--disable-gpu"]
CHARTS_IN_VIEW_ARE_DRAWN = """() => {
    const inView = [...document.querySelectorAll("figure")].filter((figure) => {
        const box = figure.getBoundingClientRect();
        return box.height > 0 && box.bottom > 0 && box.top < innerHeight;
    });
    return inView.length > 0 && inView.every((figure) => "drawn" in figure.dataset);
}"""


@contextmanager
def chromium() -> Iterator[Any]:
    """Starts the Chromium on the PATH, in which no host name resolves."""
    from playwright.sync_api import sync_playwright  # the stacks' images do not have it

    if not (program := next(filter(None, map(shutil.which, ("google-chrome", "chromium"))), None)):
        raise InputError("This needs chromium or google-chrome on the PATH.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=OFFLINE_FLAGS)
        yield browser
        browser.close()


def write_long_run(folder: Path) -> None:
    """Writes journals whose values are noise, so that they compress no better than a run's."""
    draw = random.Random(0)
    letters = "etaoinshrdlucmfwypvbgk0123456789"
    words = ["".join(draw.choices(letters, k=draw.randint(2, 8))) for _ in range(20_000)]
    zipf = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    # Texts are slices of one long text, which is far quicker than drawing each one's words.
    corpus = draw.choices(words, cum_weights=zipf, k=500_000)

    def text(length: int) -> str:
        start = draw.randrange(len(corpus) - length)
        return " ".join(corpus[start : start + length])

    def group(step: int, split: str, row: int, prompt: str, size: int) -> Iterator[dict[str, Any]]:
        place = {"step": step, "split": split, "set": None, "source": "rows.csv", "row": row}
        for _ in range(size):
            is_correct = draw.random() < 0.2 + 0.6 * step / STEPS
            yield place | {
                "group": row,
                "prompt": prompt,
                "answer": str(row),
                "response": text(WORDS_A_SAMPLE),
                "reward": float(is_correct),
                "reward_parts": {"math": float(is_correct)},
                "correct": is_correct,
                "advantage": draw.gauss(0, 1) if split == "train" else None,
                "response_tokens": draw.randint(200, 400),
                "stop_reason": "stop",
            }

    names = [name for name in HEADLINE if not name.startswith("val/")]
    names += [f"train/other_{number}" for number in range(METRICS - len(names))]
    held_out = [text(40) for _ in range(VALIDATION_PROMPTS)]
    metrics, samples, timeline = [], [], []
    for step in range(1, STEPS + 1):
        metrics.append({"step": step} | {name: draw.lognormvariate(-2, 0.3) for name in names})
        samples += group(step, "train", step, text(40), GROUP_SIZE)
        if step % VALIDATE_EVERY == 0:
            mean = draw.gauss(0.2 + 0.6 * step / STEPS, 0.02)
            edges = {"val/accuracy_low": mean - 0.05, "val/accuracy_high": mean + 0.05}
            metrics[-1] |= {"val/accuracy": mean, **edges}
            for row, prompt in enumerate(held_out):
                samples += group(step, "val", row, prompt, 1)
        synced, sampled, scored, end = accumulate(draw.uniform(1, 20) for _ in range(4))
        timeline.append(
            {"step": step, "start": 50.0 * step, "seconds": end}
            | {"sampler": [["sync", 0, synced], ["generate", synced, sampled]]}
            | {
                "trainer": [
                    ["sync", 0, synced],
                    ["score", sampled, scored],
                    ["update", scored, end],
                ]
            }
        )
    for name, lines in (("metrics", metrics), ("samples", samples), ("timeline", timeline)):
        append_to_journal(folder / f"{name}.jsonl", lines)


def time_large_report() -> None:
    with TemporaryDirectory() as scratch:
        folder, page = Path(scratch), Path(scratch, "report.html")
        write_long_run(folder)
        journals = sum(path.stat().st_size for path in folder.iterdir())
        print(f"  {STEPS:,} steps, in {journals / 1e6:.0f} MB of journals. Medians of {REPEATS}:")
        wall, cpu = map(median, zip(*(_write(folder, page) for _ in range(REPEATS)), strict=True))
        print(f"  'galley report' takes {wall:.1f} s ({cpu:.1f} s of CPU time).")
        print(f"  The page has {page.stat().st_size / 1e6:.1f} MB.")
        with chromium() as browser:
            times = zip(*(_open(browser, page) for _ in range(REPEATS)), strict=True)
            curves, cpu, samples = map(median, times)
        print(f"  It opens in {curves:.1f} s ({cpu:.1f} s of CPU time in the page's main thread).")
        print(f"  Its samples open in {samples:.1f} s more.")


def _write(folder: Path, page: Path) -> tuple[float, float]:
    """Returns the command's seconds by the clock and on the CPU."""
    before, start = os.times(), time.perf_counter()
    command = [sys.executable, "-m", "galley", "report", folder, "--out", page]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])


def _open(browser: Any, path: Path) -> tuple[float, float, float]:
    """Times the charts in view, by the clock and on the CPU, and then the first samples."""
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        devtools = context.new_cdp_session(page)
        devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
        start = time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_function(CHARTS_IN_VIEW_ARE_DRAWN)
        opened = time.perf_counter()
        metrics = devtools.send("Performance.getMetrics")["metrics"]
        cpu = next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")
        page.get_by_role("link", name="Samples").click()
        page.locator(".group").first.wait_for()
        return opened - start, cpu, time.perf_counter() - opened
