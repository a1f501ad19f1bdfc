// The view of time: what the sampler and the trainer did in each step, and where the time went.
"use strict";

const LANES = ["sampler", "trainer"];
const WINDOW_SIZES = [1, 2, 5, 10, 20, 50];
const IDLE = "idle";
// The usual activities and phases have the same colour in every report. Others take a spare one.
const USUAL_COLOURS = {
  [IDLE]: "var(--rule)",
  generate: "#56b4e9",
  "sampling and scoring": "#56b4e9",
  update: "#e69f00",
  sync: "#cc79a7",
  "weight sync": "#cc79a7",
  score: "#2fbf95",
  validation: "#a9a1f0",
  save: "#9aa7b8",
  offload: "#d9b99b",
};
const SPARE_COLOURS = ["#e3d84a", "#f08a5d", "#b5d98a"];

class TimelineView {
  constructor({ runs }) {
    this.colours = new Map(Object.entries(USUAL_COLOURS));
    this.sparesUsed = 0;
    const timed = runs.filter((run) => Object.keys(run.phases).length);
    this.element = el(
      "section",
      runs.filter((run) => run.timeline).map((run) => this.timelineCard(run, runs.length > 1)),
      runs.some((run) => !run.timeline) &&
        el(
          "p.notice",
          `There is no timeline.jsonl in ${runs
            .filter((run) => !run.timeline)
            .map((run) => run.name)
            .join(", ")}.`,
        ),
      timed.length > 0 && this.phasesCard(timed),
    );
  }

  colourOf(activity) {
    if (!this.colours.has(activity)) {
      this.colours.set(activity, SPARE_COLOURS[this.sparesUsed++ % SPARE_COLOURS.length]);
    }
    return this.colours.get(activity);
  }

  timelineCard({ timeline, label, name }, isOneOfSeveral) {
    const { steps, logged_steps, totals, seconds } = timeline;
    const lanes = LANES.filter((lane) => lane in totals);
    const shares = lanes.map((lane) => {
      const busy = Object.entries(totals[lane]);
      const parts = [...busy, [IDLE, Math.max(0, seconds - sum(busy.map(([, time]) => time)))]];
      const share = (time) => `${((100 * time) / seconds).toFixed(1)}%`;
      return el(".lane", el("span", lane), this.stackedBar(parts, seconds, share));
    });
    return el(
      "article.card.timeline",
      el("h2", "Sampler and trainer", isOneOfSeveral && el("span.muted", ` ${label}`)),
      steps.length < logged_steps &&
        el(
          "p.notice",
          `This page has room for the last ${formatNumber(steps.length)} of ` +
            `${count(logged_steps, "step")}. All of them are in ${name}/timeline.jsonl.`,
        ),
      steps.length > 0 && this.stepBrowser(steps, lanes),
      el("h3", `Shares of the whole run's ${formatSeconds(seconds)}`),
      shares,
    );
  }

  /** Shows a few steps end to end, so that the pause before a resumed step takes no room. */
  stepBrowser(steps, lanes) {
    const [chart, reading] = [el("div"), el("p.status", { role: "status" })];
    const hint = "Point at a span for its duration. A gap is idle time.";
    const numbers = steps.map(({ step }) => step);
    const draw = (start) => {
      const size = Number(sizeList.value);
      slider.max = Math.max(0, steps.length - size);
      slider.value = start;
      const shown = steps.slice(slider.valueAsNumber, slider.valueAsNumber + size);
      stepBox.value = shown[0].step;
      reading.textContent = hint;
      const row = (name, cell) => {
        const widths = (step) => ({ style: { flexGrow: 1000 * step.seconds } });
        const cells = shown.map((step) => el(".cell", widths(step), cell(step)));
        return el(".lane", el("span", name), el(name === "step" ? ".track.axis" : ".track", cells));
      };
      fill(
        chart,
        row("step", ({ step, seconds }) => [
          el("b", step),
          el("span.muted", ` · ${formatSeconds(seconds)}`),
        ]),
        lanes.map((lane) =>
          row(lane, (step) => step[lane].map((span) => this.span(span, step, lane, reading))),
        ),
      );
    };
    const redraw = () => draw(slider.valueAsNumber);
    const slider = el("input", {
      type: "range",
      "aria-label": "First step shown",
      oninput: redraw,
    });
    const stepBox = numberBox("Number of the first step shown", "", {
      onchange: () => draw(nearestIndex(numbers, numberIn(stepBox, Infinity))),
    });
    const sizeList = dropDown(
      "Steps shown",
      WINDOW_SIZES.map((n) => [n, count(n, "step")]),
      redraw,
    );
    sizeList.value = matchMedia("(max-width: 720px)").matches ? 2 : 5;
    draw(steps.length);
    const controls = el(
      ".controls",
      el(".stepper.grows", labelled("From step", stepBox), slider),
      sizeList,
    );
    return [controls, chart, reading];
  }

  span([activity, from, to], { step, seconds }, lane, reading) {
    const percent = (time) => `${(100 * Math.max(0, Math.min(time, seconds))) / seconds}%`;
    const text = `Step ${step}, ${lane}: ${activity} for ${formatSeconds(to - from)}, from ${formatSeconds(from)} into the step.`;
    const read = () => (reading.textContent = text);
    const style = {
      left: percent(from),
      right: percent(seconds - to),
      background: this.colourOf(activity),
    };
    const attributes = { style, tabindex: 0, role: "img", "aria-label": text };
    return el(
      ".span",
      { ...attributes, onpointerenter: read, onfocus: read },
      el("span", activity),
    );
  }

  /** Draws [name, seconds] parts as a bar whose full width is `whole`, with a key under it. */
  stackedBar(parts, whole, format) {
    const segment = ([name, time]) =>
      el("span", { style: { width: `${(100 * time) / whole}%`, background: this.colourOf(name) } });
    const key = ([name, time]) =>
      el("span", swatch(this.colourOf(name)), `${name} `, el("b", format(time)));
    return el("div", el(".bar", parts.map(segment)), el(".legend", parts.map(key)));
  }

  phasesCard(runs) {
    const longest = Math.max(...runs.map((run) => sum(Object.values(run.phases))));
    const row = (run) => [
      runs.length > 1 && el("h3", swatch(run.colour), run.label),
      this.stackedBar(Object.entries(run.phases), longest, formatSeconds),
    ];
    return el(
      "article.card.timeline.phases",
      el("h2", "Mean seconds a step, by phase"),
      runs.map(row),
    );
  }
}
