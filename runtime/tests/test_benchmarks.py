"""Benchmarks that reach into the runtime still run to their end. No time is checked."""

import importlib
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def shrunk(monkeypatch):
    """Imports a benchmark, with other values for the constants that set its size."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "ci/benchmarks")

    def load(name, **constants):
        module = importlib.import_module(name)
        for constant, value in constants.items():
            monkeypatch.setattr(module, constant, value)
        return module

    return load


def test_the_drivers_benchmark_reports_packing_and_the_whole_step(shrunk, capsys):
    shrunk("driver_work", GROUPS=2, SCALE=2).time_the_driver(steps=1)
    reported = re.findall(r"  (.+): 16 samples of 4096 tokens", capsys.readouterr().out)
    assert reported == ["Planning and packing", "All"]


def test_the_simulation_trains_on_stale_answers_of_the_set_length(shrunk, capsys):
    equal_lengths = {"MEDIAN_TOKENS": 10, "PROMPT_SIGMA": 0, "ANSWER_SIGMA": 0}
    shrunk("simulation", GROUPS=2, STALENESS=1, SYNC_SECONDS=0, **equal_lengths).simulate(steps=3)
    expected = "10 tokens on average, 0.0% of them at the limit, and a staleness of at most 1."
    assert expected in capsys.readouterr().out
