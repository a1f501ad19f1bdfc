"""What a report holds, and what it leaves out. test_report_browser.py tests how it is shown."""

import json
import math
import random
import shutil
import tracemalloc
from collections import Counter
from itertools import accumulate, pairwise
from pathlib import Path

import pytest

from benchmarks.large_report import GROUP_SIZE, STEPS, write_long_run
from galley.cli.report import report
from galley.errors import InputError
from galley.ops.report import page as page_module
from galley.ops.report.history import read_histories
from galley.ops.report.labels import compare_recipes, label_runs
from galley.ops.report.layout import arrange
from galley.ops.report.page import render_page
from galley.ops.report.samples import choose_samples
from galley.ops.report.saving import is_free_or_report
from support.reports import HOSTILE, embedded, sample, timeline_of_a_run, write_run
from support.runs import cli, train

STORED_RUN = Path(__file__).parent / "formats/1/run"
DRAW = random.Random(0)


def page_of(*folders):
    return render_page(read_histories(folders))


def runs_in(page):
    return embedded(page, "report")[0]["runs"]


def points(curve):
    return dict(zip(accumulate(curve["gaps"]), curve["values"], strict=True))


def chosen(folder, budget, wanted=()):
    splits = choose_samples(folder / "samples.jsonl", budget, wanted)
    tag = '<script type="application/octet-stream" id="x">{}<'
    return {name: embedded(tag.format(s.groups.as_base64()), "x") for name, s in splits.items()}


def noise(size):
    return DRAW.randbytes(size // 2).hex()


def test_curves_keep_seven_digits_whole_numbers_and_values_that_are_not_finite(tmp_path):
    values = {0: 1 / 3, 5: 123456789012, 6: math.inf, 9: -2.5e-14}
    run = write_run(tmp_path / "a", metrics=[{"step": s, "x": v} for s, v in values.items()])
    (shown,) = runs_in(page_of(run))
    assert points(shown["curves"]["x"]) == {0: 0.3333333, 5: 123456789012, 6: None, 9: -2.5e-14}
    assert not shown["is_thinned"]


def test_thinning_keeps_spikes_and_true_values_and_spares_short_curves(tmp_path, monkeypatch):
    monkeypatch.setattr(page_module, "MAX_POINTS", 120)
    long = {step: step % 7 for step in range(1000)} | {333: 99, 334: -99, 700: math.nan}
    lines = [{"step": s, "long": v} | ({} if s % 50 else {"short": s}) for s, v in long.items()]
    (shown,) = runs_in(page_of(write_run(tmp_path / "a", metrics=lines)))
    kept = points(shown["curves"]["long"])
    assert shown["is_thinned"]
    assert len(points(shown["curves"]["short"])) == 20
    assert kept.pop(700) is None
    assert 80 < len(kept) <= 100
    assert {0, 333, 334, 999} <= kept.keys()
    assert kept.items() <= long.items()


def test_bands_get_no_chart_and_each_set_has_one_chart_of_pass_at_k():
    banded = [
        f"val/{of}{name}" for of in ("", "aime/") for name in ("accuracy", "pass@2", "pass@16")
    ]
    metrics = [f"{name}{edge}" for name in banded for edge in ("", "_low", "_high")]
    metrics += ["train/reward", "train/clip_low", "val/reward/accuracy", "val/aime/reward", "mine"]
    sections = arrange(metrics)
    assert {title: [chart.metrics for chart in sections[title]] for title in sections} == {
        "Overview": [
            ["train/reward"],
            ["val/accuracy"],
            ["val/pass@2", "val/pass@16"],
            ["val/aime/accuracy"],
        ],
        "Validation": [["val/reward/accuracy"]],
        "Validation: aime": [["val/aime/pass@2", "val/aime/pass@16"], ["val/aime/reward"]],
        "Training": [["train/clip_low"]],
        "Other": [["mine"]],
    }


def recipe(lr=0.1, seed=0, **more):
    return {"optimizer": {"lr": lr}, "run": {"dir": noise(8), "seed": seed}, **more}


@pytest.mark.parametrize(
    ("recipes", "labels"),
    [
        ([recipe()], ["a"]),
        ([recipe(), recipe()], ["a", "b"]),
        ([recipe(), recipe(lr=0.2)], ["optimizer.lr=0.1", "optimizer.lr=0.2"]),
        ([recipe(), recipe(newer=None)], ["a", "b"]),
        ([recipe(), recipe(seed=1), {}], ["a: run.seed=0", "b: run.seed=1", "c"]),
        (
            [recipe(), recipe(), recipe(seed=1)],
            ["a: run.seed=0", "b: run.seed=0", "c: run.seed=1"],
        ),
        (
            [
                dict.fromkeys("vwxy", first) | {"z": last}
                for first, last in ((0, 0), (1, 0), (1, 1))
            ],
            [f"v={v}, z={z}, w={v} and 2 more" for v, z in ((0, 0), (1, 0), (1, 1))],
        ),
    ],
)
def test_runs_are_labelled_by_the_keys_in_which_they_differ(recipes, labels):
    assert label_runs("abc"[: len(recipes)], recipes) == labels


def test_no_secret_of_a_recipe_is_shown(monkeypatch):
    def with_secret(secret):
        servers = [{"url": f"https://host.invalid/mcp?k={secret}"}, ["tool", "--token", secret]]
        arguments = {"api_key": secret, "note": f"hf_{secret * 3}", "plain": "shown"}
        return {"reward": {"arguments": arguments}, "agent": {"mcp": servers}, "x": f"is {secret}!"}

    secrets = ["firstSECRET1234", "otherSECRET5678"]
    monkeypatch.setenv("ONE_TOKEN", secrets[0])
    monkeypatch.setenv("OTHER_TOKEN", secrets[1])
    for recipes in ([with_secret(s) for s in secrets], [with_secret("unknownSECRET90") | {"x": 1}]):
        shown = str([compare_recipes(recipes), label_runs("ab"[: len(recipes)], recipes)])
        assert "SECRET" not in shown
        assert "shown" in shown


def test_samples_that_do_not_fit_are_left_out_by_whole_groups_and_evenly(tmp_path):
    def lines():
        for step in range(1, 201):
            yield from (sample(step, n // 4, noise(200), 1.0) for n in range(12))
            for name in ("aime", "quiz") if step % 10 == 0 else ():
                yield from (sample(step, n // 2, noise(200), 1.0, "val", name) for n in range(20))

    splits = chosen(write_run(tmp_path / "a", samples=lines()), 60_000, wanted={77})
    assert {len(group["samples"]) for group in splits["train"]} == {4}
    assert {len(group["samples"]) for group in splits["val"]} == {2}
    steps = sorted({group["step"] for group in splits["train"]})
    assert {1, 77, 200} <= set(steps)
    assert 20 < len(steps) < 200
    assert max(after - before for before, after in pairwise(steps)) <= 13
    validations = {group["step"] for group in splits["val"]}
    times_kept = Counter((group["set"], group["row"]) for group in splits["val"])
    assert times_kept["aime", 0] == times_kept["quiz", 0] == len(validations) > 10


def test_a_large_file_of_samples_is_not_held_in_memory(tmp_path):
    run, text = write_run(tmp_path / "a"), noise(5000)
    with (run / "samples.jsonl").open("w") as file:
        for step in range(2):
            file.writelines(json.dumps(sample(step, n // 2, text, 1.0)) + "\n" for n in range(2000))
    tracemalloc.start()
    groups = chosen(run, 100_000)["train"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert {group["step"] for group in groups} == {0, 1}
    assert peak < (run / "samples.jsonl").stat().st_size / 8


def test_old_and_new_lines_mix_and_a_half_written_one_is_skipped(tmp_path):
    old = [{"split": "train", "step": 1, "prompt": p, "response": "r", "reward": 1} for p in "aab"]
    new = sample(2, 0, "r", math.nan, answer={"n": 2**70}, reward_parts={"exact": math.nan})
    run = write_run(tmp_path / "a", samples=[*old, new, new | {"group": 1}])
    with (run / "samples.jsonl").open("a") as file:
        file.write('{"step": 3, "split": "train", "pro')
    groups = sorted(embedded(page_of(run), "groups-0-train"), key=lambda group: group["step"])
    assert [(g["step"], len(g["samples"])) for g in groups] == [(1, 2), (1, 1), (2, 1), (2, 1)]
    assert groups[2]["answer"] == f'{{"n": {2**70}}}'
    assert groups[2]["samples"][0]["reward_parts"] == {"exact": None}
    assert "reward" not in groups[2]["samples"][0]


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("samples.jsonl", '{"step": 1, "split": "val"}\nnonsense\n', "line 2 is damaged"),
        ("samples.jsonl", '{"step": 1, "split": "val", oops\n', "line 1 is damaged"),
        ("samples.jsonl", '{"step": 4, "messages": [1]}\n', "damaged sample at step 4"),
        ("timeline.jsonl", '{"step": 4, "seconds": 1, "trainer": [1]}\n', "damaged at step 4"),
        ("recipe.yaml", "- a list", "is not a recipe"),
    ],
)
def test_a_damaged_file_is_named(file, text, message, tmp_path):
    run = write_run(tmp_path / "a")
    (run / file).write_text(text)
    with pytest.raises(InputError, match=f"{file}.*{message}"):
        page_of(run)


def test_a_long_timeline_keeps_its_last_steps_and_the_totals_of_all(tmp_path, monkeypatch):
    monkeypatch.setattr(page_module, "MAX_SPANS", 10)
    (shown,) = runs_in(page_of(write_run(tmp_path / "a", timeline=timeline_of_a_run())))
    timeline = shown["timeline"]
    assert [step["step"] for step in timeline["steps"]] == [18, 19, 20]
    assert (timeline["logged_steps"], timeline["totals"]["sampler"]) == (20, {"generate": 60})


def test_a_stored_run_has_a_report():
    page = page_of(STORED_RUN)
    assert points(runs_in(page)[0]["curves"]["train/reward"]) == {1: 0.5672873, 2: 0.282724}
    assert "078" in [group["prompt"] for group in embedded(page, "groups-0-val")]


def test_a_folders_name_is_escaped_in_the_page(tmp_path):
    page = page_of(write_run(tmp_path / "<img src=x>", samples=[sample(1, 0, HOSTILE, 1.0)]))
    assert "<title>Galley: &lt;img src=x&gt;</title>" in page
    assert "<img src=x" not in page


def test_the_report_of_an_earlier_release_is_recognised(tmp_path):
    (tmp_path / "old.html").write_text(
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
        "style-src 'unsafe-inline'\">\n<title>Galley: run</title>"
    )
    assert is_free_or_report(tmp_path / "old.html")


def test_a_picture_has_the_pages_labels(tmp_path, monkeypatch):
    from matplotlib.figure import Figure

    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *a, **k: (figures.append(a[0]), save(*a, **k)))
    runs = [write_run(tmp_path / name, recipe(lr)) for name, lr in (("a", 0.1), ("b", 0.2))]
    report(runs, tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    labels = [text.get_text() for text in figures[0].legends[0].texts]
    assert labels == ["optimizer.lr=0.1", "optimizer.lr=0.2"]


def test_the_command_overlays_runs_and_names_a_wrong_folder(tmp_path):
    for name in ("gpu", "npu"):
        write_run(tmp_path / name)
    assert cli("report", "gpu", "npu", cwd=tmp_path).returncode == 0
    runs = runs_in((tmp_path / "report.html").read_text())
    assert [run["label"] for run in runs] == ["gpu", "npu"]
    with pytest.raises(InputError, match=r"has no metrics\.jsonl"):
        report([tmp_path / "tpu"], tmp_path / "report.html")


def test_a_run_leaves_its_report(tmp_path):
    page = (train(tmp_path, "run.steps=1").run_dir / "report.html").read_text()
    assert "train/gen_kl_error" in runs_in(page)[0]["curves"]
    assert {group["step"] for group in embedded(page, "groups-0-val")} == {0, 1}


@pytest.mark.slow
def test_the_report_of_ten_thousand_steps_is_under_ten_megabytes(tmp_path):
    write_long_run(tmp_path)
    page = page_of(tmp_path)
    assert len(page.encode()) < 10_000_000
    (shown,) = runs_in(page)
    assert len(shown["curves"]["train/reward"]["values"]) == STEPS
    assert len(shown["timeline"]["steps"]) == STEPS
    groups = embedded(page, "groups-0-train")
    assert len(groups) > 300
    assert {len(group["samples"]) for group in groups} == {GROUP_SIZE}
    shutil.rmtree(tmp_path)  # its samples have over 100 MB
