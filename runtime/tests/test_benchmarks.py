"""Benchmarks that reach into the runtime still run to their end. No time is checked."""

import re
from unittest.mock import patch

import pytest

from benchmarks import driver_work, simulation

pytestmark = pytest.mark.slow


def test_the_drivers_benchmark_reports_packing_and_the_whole_step(capsys):
    with patch.multiple(driver_work, GROUPS=2, SCALE=2):
        driver_work.time_the_driver(steps=1)
    reported = re.findall(r"  (.+): 16 samples of 4096 tokens", capsys.readouterr().out)
    assert reported == ["Planning and packing", "All"]


def test_the_simulation_trains_on_stale_answers_of_the_set_length(capsys):
    equal_lengths = {"MEDIAN_TOKENS": 10, "PROMPT_SIGMA": 0, "ANSWER_SIGMA": 0}
    with patch.multiple(simulation, GROUPS=2, STALENESS=1, SYNC_SECONDS=0, **equal_lengths):
        simulation.simulate(steps=3)
    expected = "10 tokens on average, 0.0% of them at the limit, and a staleness of at most 1."
    assert expected in capsys.readouterr().out
