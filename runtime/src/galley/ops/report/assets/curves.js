// The view of curves: the sections of charts, and the controls that they share.
"use strict";

const SMOOTHING_WEIGHTS = [0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999];

class CurvesView {
  constructor(report, go) {
    const { runs, sections } = report;
    const firstSteps = runs.flatMap((run) => [...run.curves.values()].map(({ steps }) => steps[0]));
    this.first = firstSteps.length ? Math.min(...firstSteps) : 0;
    this.last = Math.max(this.first + 1, ...runs.map((run) => run.last_step));
    const length = this.last - this.first;
    Object.assign(this, { go, from: this.first, to: this.last, hiddenRuns: new Set() });
    this.smoothing = length > 2000 ? 0.95 : length > 300 ? 0.8 : length > 40 ? 0.6 : 0;

    this.charts = new Map();
    const watcher = new IntersectionObserver((entries) => {
      for (const { target, isIntersecting } of entries) {
        this.charts.get(target).isOnScreen = isIntersecting;
        this.charts.get(target).refresh();
      }
    });
    const chartElement = (layout) => {
      const chart = new Chart(layout, report, this);
      this.charts.set(chart.element, chart);
      watcher.observe(chart.element);
      return chart.element;
    };
    this.element = el(
      "section",
      this.controls(runs),
      runs.some((run) => run.is_thinned) &&
        el(
          "p.notice",
          "To fit in this page, the longest curves hold only the lowest and the highest value of " +
            "each stretch of steps. metrics.jsonl in the run folder has every step.",
        ),
      !sections.length && el("p.empty", "No step has been logged yet."),
      sections.map(({ title, charts }) =>
        el(".section", el("h2", title), el(".charts", charts.map(chartElement))),
      ),
    );
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
      for (const chart of this.charts.values()) chart.rebuild();
    });
    this.update();
  }

  controls(runs) {
    const zoom = () =>
      this.zoomTo(numberIn(this.fromBox, -Infinity), numberIn(this.toBox, Infinity));
    this.fromBox = numberBox("First step", "", { onchange: zoom });
    this.toBox = numberBox("Last step", "", { onchange: zoom });
    this.resetButton = button("Reset zoom", () => this.zoomTo(-Infinity, Infinity));
    this.weight = el("output");
    const slider = el("input", {
      type: "range",
      "aria-label": "Smoothing",
      max: SMOOTHING_WEIGHTS.length - 1,
      value: SMOOTHING_WEIGHTS.indexOf(this.smoothing),
      oninput: () => {
        this.smoothing = SMOOTHING_WEIGHTS[slider.value];
        this.update();
      },
    });
    const search = el("input", {
      type: "search",
      "aria-label": "Find a metric",
      placeholder: "Find a metric",
      oninput: () => this.showOnly(search.value),
    });
    this.search = search;
    return el(
      ".controls.sticky",
      labelled("Smoothing", slider, this.weight),
      labelled("Steps", this.fromBox, "to", this.toBox),
      this.resetButton,
      search,
      el("span.hint", "Drag to zoom. Click a step to read its samples."),
      runs.length > 1 &&
        el(
          ".runs",
          runs.map((run) => this.runToggle(run)),
        ),
    );
  }

  runToggle(run) {
    const onchange = () => {
      if (!this.hiddenRuns.delete(run)) this.hiddenRuns.add(run);
      this.update();
    };
    const box = el("input", { type: "checkbox", checked: "", onchange });
    box.style.accentColor = run.colour;
    return el("label", box, run.label);
  }

  zoomTo(from, to) {
    const clamp = (step) => Math.max(this.first, Math.min(this.last, step));
    this.from = Math.min(clamp(Math.floor(Math.min(from, to))), this.last - 1);
    this.to = Math.max(clamp(Math.ceil(Math.max(from, to))), this.from + 1);
    this.update();
  }

  showOnly(text) {
    const wanted = text.trim().toLowerCase();
    for (const { element, metrics } of this.charts.values()) {
      element.hidden = !metrics.some((metric) => metric.toLowerCase().includes(wanted));
    }
  }

  update() {
    [this.fromBox.value, this.toBox.value] = [this.from, this.to];
    this.weight.value = this.smoothing || "off";
    this.resetButton.disabled = this.from === this.first && this.to === this.last;
    for (const chart of this.charts.values()) chart.refresh();
  }

  /** Scrolls to the curve that a diagnosis rests on, and shades its steps. */
  show({ diagnosis }) {
    this.diagnosis = diagnosis;
    this.showOnly((this.search.value = ""));
    this.zoomTo(-Infinity, Infinity);
    const chart = [...this.charts.values()].find(({ metrics }) =>
      metrics.includes(diagnosis.metric),
    );
    chart?.element.scrollIntoView({ block: "center" });
    chart?.area.focus({ preventScroll: true });
  }
}
