// The view that replaces the curves when each run has one step, as the folders of `galley eval` do.
"use strict";

class ValuesView {
  constructor({ runs, sections }) {
    const cell = (run, metric) => {
      const curve = run.curves.get(metric);
      if (!curve) return null;
      const interval = intervalText(run, metric, curve.steps[0]);
      return [el("b", formatNumber(curve.values[0], 7)), el("span.muted", interval)];
    };
    const headings = ["Metric", ...runs.map((run) => [swatch(run.colour), run.label])];
    const card = ({ title, charts }) => {
      const metrics = charts.flatMap((chart) => chart.metrics);
      const rows = metrics.map((metric) => [metric, ...runs.map((run) => cell(run, metric))]);
      return el("article.card.listing", el("h2", title), table(headings, rows));
    };
    this.element = el("section", sections.map(card));
  }
}
