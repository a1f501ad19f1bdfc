"""The report in Chromium, on a desktop and on a phone.

Every test also checks that the page requests nothing, logs no error, runs nothing of its data, and
does not scroll sideways.
"""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest

from benchmarks.large_report import CHARTS_IN_VIEW_ARE_DRAWN, chromium
from galley.ops.report import page as page_module
from galley.ops.report.history import read_histories
from galley.ops.report.saving import write_page
from support import reports
from support.reports import BROKEN_STEP, HOSTILE, SPIKE_STEP, STEPS, reward_at, sample, write_run

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]

SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 360, "height": 740}, "has_touch": True, "color_scheme": "dark"},
}
on_both_screens = pytest.mark.parametrize("screen", SCREENS)
# Bokeh's own record of what a chart draws, and of where a point is on the screen.
VIEW = """const view = Bokeh.index.roots.find((root) => root.frame && figure.contains(root.el));"""
DRAWN = f"""(figure) => {{ {VIEW}
    const {{ x_range, renderers }} = view.model;
    const data = renderers.map((renderer) => renderer.data_source.data);
    return {{ start: x_range.start, end: x_range.end, data }};
}}"""
POSITION = f"""(figure, [step, value]) => {{ {VIEW}
    return {{ x: view.frame.x_scale.compute(step), y: view.frame.y_scale.compute(value) }};
}}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    """Returns the report of a long run and of an agent's, with hostile text wherever text goes."""
    home = tmp_path_factory.mktemp("report")
    first = write_run(
        home / "first",
        {"algorithm": {"name": "grpo"}, "rollout": {"max_new_tokens": 64}, "optimizer": {"lr": 1}},
        metrics=reports.metrics_of_a_run(),
        samples=reports.samples_of_a_run(),
        timeline=reports.timeline_of_a_run(),
    )
    recipe = json.loads((first / "recipe.yaml").read_text()) | {"optimizer": {"lr": HOSTILE}}
    return written(first, write_run(home / "<i>agent", recipe, samples=[reports.episode()]))


def written(*runs, path=None):
    path = path or runs[0] / "report.html"
    write_page(read_histories(runs), path)
    return path


@contextmanager
def opened(browser, path, view, screen="desktop"):
    with browser.new_context(**SCREENS[screen]) as context:
        context.set_default_timeout(60_000)
        page, requests, errors = context.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda said: said.type in ("error", "warning") and errors.append(said))
        page.goto(f"{path.as_uri()}#{view}")
        expect(page.locator("main")).to_have_attribute("aria-busy", "false")
        yield page
        assert page.title().startswith("Galley: ")
        assert page.locator("img, i, #injected, main script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth - innerWidth") <= 0
        assert ([url.partition("#")[0] for url in requests], errors) == ([path.as_uri()], [])


def chart(page, title):
    figure = page.locator(f'[data-chart="{title}"]')
    figure.evaluate("(figure) => figure.scrollIntoView({block: 'center'})")
    expect(figure).to_have_attribute("data-drawn", "")
    return figure


def point_at(figure, step, value, screen="desktop"):
    plot = figure.locator(".plot")
    (plot.tap if screen == "phone" else plot.hover)(
        position=figure.evaluate(POSITION, [step, value])
    )
    return figure.locator(".tooltip")


def enter(page, label, text):
    box = page.get_by_label(label, exact=True)
    box.fill(str(text))
    box.press("Enter")


def responses(page):
    return page.locator("#samples-view .answer > .text")


@on_both_screens
def test_hover_gives_true_values_and_zoom_and_smoothing_redraw(browser, two_runs, screen):
    with opened(browser, two_runs, "curves", screen) as page:
        norms = chart(page, "train/grad_norm")
        faint, _, _, crosses = norms.evaluate(DRAWN)["data"]
        assert len(faint["x"]) < STEPS / 3
        assert (faint["x"][faint["y"].index(87.65432)], crosses["x"]) == (SPIKE_STEP, [BROKEN_STEP])
        expect(point_at(norms, SPIKE_STEP, 87.65432, screen)).to_contain_text("step 1,23487.65432")
        expect(point_at(norms, BROKEN_STEP, 87, screen)).to_contain_text("step 2,000not finite")

        constant = chart(page, "time/step")
        top, bottom = (constant.evaluate(POSITION, [1, value])["y"] for value in (5.1, 4.9))
        assert 0 < top < bottom < constant.bounding_box()["height"]

        quiz = chart(page, "val/quiz/accuracy")
        band = quiz.evaluate(DRAWN)["data"][0]
        assert (band["y1"], band["y2"]) == ([0.1, 0.25, 0.4], [0.3, 0.45, 0.6])
        expect(point_at(quiz, 1400, 0.3, screen)).to_contain_text("step 1,5000.35 [0.25, 0.45]")

        enter(page, "First step", 100)
        enter(page, "Last step", 110)
        page.get_by_label("Smoothing").fill("2")
        rewards = chart(page, "train/reward")
        expect(point_at(rewards, 105, 0.1, screen)).to_contain_text("step 1050.12625 smoothed")
        faint, smooth, *_ = rewards.evaluate(DRAWN)["data"]
        raw = [reward_at(step) for step in range(99, 111)]
        assert (faint["x"], faint["y"]) == (list(range(99, 111)), pytest.approx(raw))
        weights = {step: 0.5 ** (110 - step) for step in range(1, 111)}
        mean = sum(w * reward_at(step) for step, w in weights.items()) / sum(weights.values())
        assert smooth["y"][-1] == pytest.approx(mean)
        page.get_by_label("Smoothing").fill("0")
        expect(point_at(chart(page, "train/reward"), 106, 0.1, screen)).to_contain_text("0.0265")
        assert rewards.evaluate(DRAWN)["data"][1]["y"] == pytest.approx(raw)


def test_a_drag_zooms_every_chart_and_a_click_opens_the_steps_samples(browser, two_runs):
    with opened(browser, two_runs, "curves") as page:
        rewards, quiz = chart(page, "train/reward"), chart(page, "val/quiz/accuracy")
        point_at(rewards, 1000, 0.4)
        page.mouse.down()
        for step in (1500, 2000):
            point_at(rewards, step, 0.4)
        page.mouse.up()
        expect(page.get_by_role("button", name="Reset zoom")).to_be_enabled()
        for drawn in (rewards.evaluate(DRAWN), quiz.evaluate(DRAWN)):
            assert (drawn["start"], drawn["end"]) == pytest.approx((1000, 2000), abs=50)
        page.get_by_role("button", name="Reset zoom").click()
        assert quiz.evaluate(DRAWN)["end"] >= STEPS

        page.get_by_label("optimizer.lr=1", exact=True).uncheck()
        assert not any(data["x"] for data in quiz.evaluate(DRAWN)["data"])
        page.get_by_label("optimizer.lr=1", exact=True).check()
        point_at(quiz, 1500, 0.3)
        page.mouse.down()
        page.mouse.up()
        expect(responses(page).first).to_have_text("try 0 at 1500")


def test_a_diagnosis_leads_to_its_curve_which_the_keyboard_reads(browser, two_runs):
    with opened(browser, two_runs, "recipe") as page:
        expect(page.locator(".listing").first.locator("td")).to_have_text(
            ["optimizer.lr", "1", HOSTILE]
        )
        diagnosis = page.locator(".diagnosis.current", has_text="rollout.max_new_tokens")
        diagnosis.get_by_role("button", name="Show train/truncated").press("Enter")
        figure = page.locator('[data-chart="train/truncated"][data-drawn]')
        expect(figure).to_be_in_viewport()
        for key in ("End", "ArrowLeft"):
            page.keyboard.press(key)
        expect(figure.locator(".tooltip")).to_contain_text("step 2,9990.9")
        page.keyboard.press("Enter")
        expect(page.locator("#samples-view .status")).to_contain_text("no samples of step 2999")

        page.go_back()
        page.get_by_label("Find a metric").fill("SCRIPT")
        expect(page.locator("figure:visible .title")).to_have_text([f"train/reward/{HOSTILE}"])
        page.wait_for_function(CHARTS_IN_VIEW_ARE_DRAWN)
        page.get_by_label("Find a metric").fill("grad")
        norms = chart(page, "train/grad_norm")
        norms.get_by_role("button", name="Log scale").click()
        expect(norms).to_have_attribute("data-drawn", "")
        low, middle, high = (norms.evaluate(POSITION, [1, value])["y"] for value in (1, 9, 81))
        assert low - middle == pytest.approx(middle - high)


@on_both_screens
def test_samples_are_browsed_filtered_and_searched(browser, two_runs, screen):
    with opened(browser, two_runs, "samples", screen) as page:
        first, _, hostile = page.locator(".group").all()
        expect(first.locator(".question .text")).to_have_text(["What is 0 + 0?", "0"])
        expect(first.locator(".facts").first).to_have_text("✓ 1advantage +0.5exact 124 tokens")
        hostile.get_by_text("Extra", exact=True).click()
        extra = json.dumps({"a": HOSTILE})
        expect(hostile.locator(".text, .failure")).to_have_text([*[HOSTILE] * 4, extra])
        page.get_by_role("button", name="more characters").click()
        expect(responses(page).nth(2)).to_have_text("start " + "long" * 400 + " end")

        page.get_by_label("Previous step").click()
        page.get_by_label("Lowest reward").fill("0.5")
        expect(responses(page)).to_have_text(["It is 0, says step 1500."])
        page.get_by_label("Lowest reward").fill("")
        page.get_by_label("Highest reward").fill("0")
        expect(responses(page)).to_have_text(["No idea.", HOSTILE])
        page.get_by_label("Highest reward").fill("")
        page.get_by_label("Kind of answer").select_option("Without a score")
        expect(page.locator(".failure")).to_have_text(["the reward timed out", HOSTILE])
        page.get_by_label("Kind of answer").select_option("All answers")

        page.get_by_label("Search").fill("(BANANA")
        expect(responses(page)).to_have_count(0)
        page.get_by_role("button", name="Show 1 more from other steps").click()
        expect(responses(page)).to_have_text(["Perhaps a (banana)?"])
        expect(page.locator("mark")).to_have_text(["(banana"])
        page.get_by_label("Search").fill("<script>")
        expect(responses(page)).to_have_text([HOSTILE] * 3)

        page.get_by_label("Run", exact=True).select_option("1")
        expect(page.locator(".role")).to_have_text(
            ["user", "assistant", f"tool: {HOSTILE}", "assistant"]
        )
        expect(page.locator(".message .text")).to_have_text(
            [
                '[{"type": "text", "text": "é"}]',
                HOSTILE,
                f"look({json.dumps({'at': HOSTILE})})",
                "<mark>seen</mark>",
                "done",
            ]
        )
        page.get_by_text("Tokens, with the trained").click()
        expect(page.locator("mark.trained")).to_have_text([HOSTILE, "done"])


@on_both_screens
def test_a_validation_prompt_is_followed_through_the_run(browser, two_runs, screen):
    with opened(browser, two_runs, "samples", screen) as page:
        page.get_by_label("Split").select_option("val")
        page.get_by_role("button", name="Follow this prompt").nth(1).click()
        followed = page.locator(".followed")
        expect(followed.locator(".question .text")).to_have_text(["What is 1 + 1?", "2"])
        expect(followed.locator(".facts .badge")).to_have_text(["✗ 0", "✓ 1", "✓ 1"])
        expect(followed.locator(".answer .text")).to_have_text(
            [f"try 0 at {step}" for step in reports.VALIDATED_STEPS]
        )
        page.get_by_label("Order").select_option("Most worsened first")
        expect(page.locator(".change")).to_have_text(["1 → 0", "0 → 0", "0 → 1"])
        page.locator(".change").first.click()
        expect(followed.locator(".facts .badge")).to_have_text(["✓ 1", "✓ 1", "✗ 0"])
        page.get_by_label("Validations shown").select_option("Only where the reward changed")
        expect(followed.locator(".when b")).to_have_text(["Step 0", "Step 3,000"])


@on_both_screens
def test_the_timeline_places_each_span_and_sums_the_idle_time(browser, two_runs, screen):
    with opened(browser, two_runs, "timeline", screen) as page:
        enter(page, "Number of the first step shown", 7)
        update = page.get_by_label("Step 7, trainer: update")
        span, step = update.bounding_box(), update.locator("..").bounding_box()
        shares = [(span["x"] - step["x"]) / step["width"], span["width"] / step["width"]]
        assert shares == pytest.approx([3 / 5, 1 / 5], abs=0.01)
        update.hover()
        expect(page.get_by_role("status")).to_contain_text("update for 1 s, from 3 s")
        expect(page.locator(".legend")).to_have_text(
            [
                "generate 60.0%idle 40.0%",
                f"update 20.0%{HOSTILE} 20.0%idle 60.0%",
                "weight sync 1 ssampling and scoring 2 supdate 2 svalidation 0 s",
            ]
        )


def test_evaluations_of_one_step_are_a_table_and_beside_a_run_they_are_bars(browser, tmp_path):
    def evaluation(name, accuracy):
        edges = {"val/accuracy_low": accuracy - 0.25, "val/accuracy_high": accuracy + 0.25}
        return write_run(tmp_path / name, metrics=[{"step": 5, "val/accuracy": accuracy, **edges}])

    before, after = evaluation("before", 0.25), evaluation("after", 0.5)
    with opened(browser, written(before, after), "", "phone") as page:
        cells = ["val/accuracy", "0.25 [0, 0.5]", "0.5 [0.25, 0.75]"]
        expect(page.locator("main td")).to_have_text(cells)
    run = write_run(tmp_path / "run", metrics=[{"step": n, "val/accuracy": 0.1} for n in (0, 9)])
    with opened(browser, written(after, run), "") as page:
        bar = chart(page, "val/accuracy").evaluate(DRAWN)["data"][0]
        assert bar == {"x": [5], "y1": [0.25], "y2": [0.75]}


def test_the_page_says_what_it_left_out_and_where_that_is(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(page_module, "MAX_POINTS", 10)
    monkeypatch.setattr(page_module, "MAX_SPANS", 9)
    monkeypatch.setattr(page_module, "MAX_BYTES", 0)
    run = write_run(
        tmp_path / "long",
        metrics=[{"step": step, "train/reward": step} for step in range(50)],
        samples=[sample(step, 0, "yes", 1.0) for step in range(50)],
        timeline=reports.timeline_of_a_run(),
    )
    with opened(browser, written(run), "curves") as page:
        for view, text in {
            "Curves": "metrics.jsonl in the run folder has every step",
            "Samples": "0 of the 50 samples",
            "Timeline": "last 3 of 20 steps. All of them are in long/timeline.jsonl",
        }.items():
            page.get_by_role("link", name=view).click()
            expect(page.locator(f"#{view.lower()}-view .notice")).to_contain_text(text)


@pytest.mark.parametrize(
    ("metrics", "views"),
    [
        (None, ["Curves", "Samples", "Validation prompts", "Timeline", "Recipe"]),
        ([{"step": step, "train/loss": 2.0} for step in (1, 2)], ["Curves"]),
        ([], ["Curves"]),
    ],
    ids=["stored", "without samples", "without steps"],
)
def test_every_view_of_an_old_or_sparse_run_opens(metrics, views, browser, tmp_path):
    stored = Path(__file__).parent / "formats/1/run"
    run = stored if metrics is None else write_run(tmp_path / "run", metrics=metrics)
    with opened(browser, written(run, path=tmp_path / "report.html"), "", "phone") as page:
        expect(page.get_by_role("link")).to_have_text(views)
        for view in views:
            page.get_by_role("link", name=view).click()
            content = "[data-drawn], .empty, article"
            expect(page.locator("main > :visible").locator(content).first).to_be_visible()
