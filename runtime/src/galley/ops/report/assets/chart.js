// One chart, drawn by BokehJS. Bokeh gets only numbers: it would read some text as TeX or HTML.
"use strict";

const CHART_HEIGHT = 190;
const MOST_MARKED_POINTS = 40;
const HOVER_PIXELS = 4;
const DASHES = ["solid", "dashed", "dotted", "dashdot", "dotdash"];
const ALARM_COLOUR = "#d92d20";

/** Labels an axis briefly, as in 0.25, 1e-6 and 20K. */
class ShortTicks extends Bokeh.TickFormatter {
  doFormat(ticks) {
    const span = Math.abs(ticks.at(-1) - ticks[0]);
    const isZero = (tick) => ticks[0] <= 0 && Math.abs(tick) < span * 1e-9;
    const isLarge = ticks.some((tick) => Math.abs(tick) >= 1e4);
    const compact = new Intl.NumberFormat("en-US", {
      notation: "compact",
      maximumSignificantDigits: 8,
    });
    const label = (tick) =>
      isLarge && Math.abs(tick) >= 1e3 ? compact.format(tick) : formatNumber(tick, 8);
    return ticks.map((tick) => (isZero(tick) ? "0" : label(tick)));
  }
}

/** Returns a line for each run and metric. Colour tells runs apart, or metrics in a single run. */
function linesOf(metrics, { runs, colours }) {
  return runs.flatMap((run) => {
    const own = metrics.filter((metric) => run.curves.has(metric));
    return own.map((metric) => {
      const place = metrics.indexOf(metric);
      const [low, high] = ["low", "high"].map((edge) => run.curves.get(`${metric}_${edge}`));
      const short = metrics.length > 1 ? metric.split("/").at(-1) : null;
      return {
        run,
        metric,
        short,
        name: [runs.length > 1 && run.label, short].filter(Boolean).join(" · "),
        colour: runs.length > 1 ? run.colour : colours[place % colours.length],
        dash: runs.length > 1 ? DASHES[place % DASHES.length] : "solid",
        curve: run.curves.get(metric),
        // Overlapping bands cannot be read, so only the largest K has one drawn.
        interval: low && high && metric === own.at(-1) ? bandBetween(low, high) : null,
      };
    });
  });
}

class Chart {
  /** `shared` holds what all charts have in common: the zoom, the smoothing and the hidden runs. */
  constructor({ title, metrics }, report, shared) {
    Object.assign(this, { metrics, shared, isLog: false, isOnScreen: false, pointedStep: null });
    this.split = title.startsWith("val/") ? "val" : "train";
    this.lines = linesOf(metrics, report);
    this.tooltip = el(".tooltip", { role: "status" });
    this.cursor = el(".cursor");
    this.canvas = el(".canvas");
    const attributes = {
      tabindex: 0,
      role: "group",
      "aria-label": `${title} by step. The arrow keys read its values.`,
      style: { height: `${CHART_HEIGHT}px` },
      onkeydown: (event) => this.onKey(event),
      onblur: () => this.point(null),
      onpointermove: (event) => this.onPointer(event),
      onpointerdown: (event) => this.onPointer(event),
      onpointerleave: (event) => event.pointerType === "mouse" && this.point(null),
    };
    this.area = el(".plot", attributes, this.canvas, this.cursor, this.tooltip);
    this.element = el("figure.card", { "data-chart": title }, this.caption(title), this.area);
    if (metrics.length > 1) this.element.append(this.legend(report.runs.length > 1));
  }

  caption(title) {
    const toggleLog = ({ target }) => {
      target.setAttribute("aria-pressed", (this.isLog = !this.isLog));
      this.rebuild();
    };
    const hasLog = this.lines.some(({ curve }) => curve.values.some((value) => value > 0));
    const attributes = { "aria-pressed": false, "aria-label": `Log scale for ${title}` };
    const last = this.lines.length === 1 && formatNumber(this.lines[0].curve.values.at(-1));
    return el(
      "figcaption",
      el("span.title", title),
      el("span.last", { title: "The last value" }, last),
      hasLog && button("log", toggleLog, attributes),
    );
  }

  legend(isByDash) {
    const lines = new Map(this.lines.map((line) => [line.short, line]));
    const key = (line) => (isByDash ? `${line.dash}: ` : swatch(line.colour));
    return el(
      ".legend",
      [...lines].map(([name, line]) => el("span", key(line), name)),
    );
  }

  get shownLines() {
    return this.lines.filter((line) => !this.shared.hiddenRuns.has(line.run));
  }

  /** Brings the chart up to date. One that is off the screen waits until it is scrolled to. */
  refresh() {
    if (!this.isOnScreen) return;
    if (!this.plot) this.build();
    else this.draw();
  }

  rebuild() {
    this.view?.remove();
    fill(this.canvas);
    this.plot = this.view = null;
    delete this.element.dataset.drawn;
    this.refresh();
  }

  build() {
    const plot = (this.plot = Bokeh.Plotting.figure({
      height: CHART_HEIGHT,
      sizing_mode: "stretch_width",
      x_range: new Bokeh.Range1d({ start: 0, end: 1 }),
      y_range: new Bokeh.Range1d({ start: 1, end: 2 }),
      y_axis_type: this.isLog ? "log" : "linear",
      // On a touch screen a drag must scroll the page, and the boxes above the charts zoom.
      tools: matchMedia("(pointer: coarse)").matches ? [] : ["xbox_zoom"],
      toolbar_location: null,
      background_fill_color: null,
      border_fill_color: null,
      outline_line_color: null,
      min_border_left: 44,
      min_border_right: 12,
      min_border_top: 8,
    }));
    this.styleAxes();
    this.highlight = new Bokeh.BoxAnnotation({
      fill_color: "#e69f00",
      fill_alpha: 0.18,
      line_alpha: 0,
    });
    plot.add_layout(this.highlight);
    for (const line of this.lines) this.addGlyphs(line);
    this.draw();

    plot.on_event("rangesupdate", { execute: ({ x0, x1 }) => this.shared.zoomTo(x0, x1) });
    plot.on_event("tap", { execute: () => this.pointerType === "mouse" && this.openSamples() });
    Bokeh.Plotting.show(plot, this.canvas).then((view) => {
      if (plot !== this.plot) return view.remove();
      this.view = view;
      this.element.dataset.drawn = "";
    });
  }

  styleAxes() {
    const style = getComputedStyle(document.body);
    const [text, rule] = ["--muted", "--rule"].map((name) => style.getPropertyValue(name));
    const [xAxis, yAxis] = [this.plot.below[0], this.plot.left[0]];
    for (const axis of [xAxis, yAxis]) {
      axis.setv({
        formatter: new ShortTicks(),
        axis_line_color: null,
        major_tick_line_color: null,
        minor_tick_line_color: null,
        major_tick_out: 0,
        minor_tick_out: 0,
        major_label_text_color: text,
        major_label_text_font: style.fontFamily,
        major_label_text_font_size: "11px",
      });
    }
    xAxis.ticker.setv({ min_interval: 1, desired_num_ticks: 4 });
    yAxis.ticker.desired_num_ticks = 4;
    this.plot.xgrid.grid_line_color = null;
    this.plot.ygrid.grid_line_color = rule;
  }

  addGlyphs(line) {
    const [x, y, y1, y2] = ["x", "y", "y1", "y2"].map((field) => ({ field }));
    const source = (name) => {
      line[name] = new Bokeh.ColumnDataSource({ data: { x: [], y: [], y1: [], y2: [] } });
      return line[name];
    };
    const color = line.colour;
    if (line.interval?.x.length === 1) {
      // A band of one step has no width, so it is drawn as a bar.
      const ends = { x0: x, x1: x, y0: y1, y1: y2 };
      this.plot.segment({ ...ends, source: source("band"), color, alpha: 0.3, line_width: 5 });
    } else if (line.interval)
      this.plot.varea({ x, y1, y2, source: source("band"), color, alpha: 0.16 });
    this.plot.line({ x, y, source: source("faint"), color, alpha: 0.25 });
    const stroke = { color, line_width: 1.8, line_dash: line.dash, line_join: "round" };
    this.plot.line({ x, y, source: source("main"), ...stroke });
    this.plot.scatter({ x, y, source: source("dots"), color, size: 4 });
    if (line.curve.values.includes(null)) {
      const cross = { color: ALARM_COLOUR, marker: "x", size: 8, line_width: 2 };
      this.plot.scatter({ x, y, source: source("crosses"), ...cross });
    }
  }

  draw() {
    const { from, to, smoothing, diagnosis } = this.shared;
    const columns = Math.max(100, this.area.clientWidth);
    const none = { x: [], y: [], y1: [], y2: [] };
    const heights = [];
    for (const line of this.lines) {
      const isShown = this.shownLines.includes(line);
      // Validation is sparse and has its own interval, so smoothing would only make it lag.
      line.smooth = smoothing && this.split === "train" ? smoothed(line.curve, smoothing) : null;
      const [raw, main] = [line.curve, line.smooth ?? line.curve].map((curve) =>
        isShown ? pointsToDraw(curve, from, to, columns) : none,
      );
      line.main.data = main;
      line.faint.data = line.smooth ? raw : none;
      line.dots.data = raw.x.length <= (line.smooth ? 1 : MOST_MARKED_POINTS) ? raw : none;
      const inView = ({ x }, column) => column.filter((_, at) => from <= x[at] && x[at] <= to);
      const visible = inView(raw, raw.y);
      heights.push(visible.length > 1 ? visible : raw.y, inView(main, main.y));
      if (line.interval) {
        const band = isShown ? line.interval : none;
        line.band.data = band;
        heights.push(inView(band, band.y1), inView(band, band.y2));
      }
    }
    const [bottom, top, highest] = this.verticalRange(heights.flat());
    for (const line of this.lines.filter((each) => each.crosses)) {
      const { steps, values } = line.curve;
      const x = this.shownLines.includes(line) ? steps.filter((_, at) => values[at] === null) : [];
      line.crosses.data = { x, y: x.map(() => highest) };
    }
    const margin = (to - from) * 0.015;
    this.plot.x_range.setv({ start: from - margin, end: to + margin });
    this.plot.y_range.setv({ start: bottom, end: top });
    const isDiagnosed = this.metrics.includes(diagnosis?.metric);
    this.highlight.visible = isDiagnosed;
    if (isDiagnosed) {
      this.highlight.setv({ left: diagnosis.first_step - 0.5, right: diagnosis.last_step + 0.5 });
    }
  }

  /** Returns the ends of the vertical axis, and the highest value on it. */
  verticalRange(values) {
    const scaled = this.isLog ? values.filter((value) => value > 0).map(Math.log10) : values;
    const low = scaled.length ? scaled.reduce((a, b) => Math.min(a, b)) : 0;
    const high = scaled.length ? scaled.reduce((a, b) => Math.max(a, b)) : 0;
    // Smoothing adds rounding errors to a constant, which must not be magnified.
    const isFlat = high - low <= 1e-9 * Math.abs(high);
    const margin = isFlat ? Math.abs(high) * 0.1 || 1 : (high - low) * 0.07;
    return [low - margin, high + margin, high].map((end) => (this.isLog ? 10 ** end : end));
  }

  /** Points at the step under the pointer. Where steps are crowded, the nearest point wins. */
  onPointer(event) {
    this.pointerType = event.pointerType;
    if (!this.view) return;
    const { x_scale, y_scale } = this.view.frame;
    const box = this.area.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    let best = { step: null, rank: Infinity };
    for (const { curve } of this.shownLines) {
      const nearest = nearestIndex(curve.steps, x_scale.invert(x));
      const [first, end] = [-1, 1].map((side) =>
        firstAtLeast(curve.steps, x_scale.invert(x + side * HOVER_PIXELS)),
      );
      for (let at = Math.min(first, nearest); at < Math.max(end, nearest + 1); at++) {
        const across = Math.abs(x_scale.compute(curve.steps[at]) - x);
        const up = curve.values[at] === null ? y : Math.abs(y_scale.compute(curve.values[at]) - y);
        const rank = across > HOVER_PIXELS ? CHART_HEIGHT * across : across + (up || 0);
        if (rank < best.rank) best = { step: curve.steps[at], rank };
      }
    }
    this.point(best.step);
  }

  onKey(event) {
    const { from, to } = this.shared;
    const all = new Set(this.shownLines.flatMap((line) => line.curve.steps));
    const steps = [...all].filter((step) => from <= step && step <= to).sort((a, b) => a - b);
    const at = steps.indexOf(this.pointedStep);
    const stride = event.shiftKey ? Math.ceil(steps.length / 20) : 1;
    const last = steps.length - 1;
    const moves = {
      ArrowLeft: at < 0 ? last : at - stride,
      ArrowRight: at + stride,
      Home: 0,
      End: last,
    };
    if (event.key in moves)
      this.point(steps[Math.max(0, Math.min(last, moves[event.key]))] ?? null);
    else if (event.key === "Enter") this.openSamples();
    else if (event.key === "Escape") this.shared.zoomTo(-Infinity, Infinity);
    else return;
    event.preventDefault();
  }

  /** Shows the logged values of a step, or with null hides them. */
  point(step) {
    this.pointedStep = this.view ? step : null;
    this.area.classList.toggle("pointed", this.pointedStep !== null);
    if (this.pointedStep === null) return void fill(this.tooltip);
    const x = this.view.frame.x_scale.compute(step);
    this.cursor.style.left = `${Math.max(0, Math.min(x, this.area.clientWidth))}px`;
    this.tooltip.classList.toggle("at-left", x > this.area.clientWidth / 2);
    const rows = this.shownLines.map((line) => this.tooltipRow(line, step));
    fill(this.tooltip, el(".step", `step ${formatNumber(step)}`), rows);
  }

  tooltipRow({ run, metric, curve, smooth, colour, name }, step) {
    const value = valueAt(curve, step);
    if (value === undefined) return null;
    return el(
      ".row",
      swatch(colour),
      el("b", formatNumber(value, 7)),
      el("span.muted", intervalText(run, metric, step)),
      smooth &&
        value !== null &&
        el("span.muted", ` smoothed ${formatNumber(valueAt(smooth, step))}`),
      name && el(".name", name),
    );
  }

  openSamples() {
    const step = this.pointedStep;
    const hasSamples = ({ run, curve }) => run.logged.has(this.split) && curve.steps.includes(step);
    const line = this.shownLines.find(hasSamples);
    if (line) this.shared.go("samples", { run: line.run, split: this.split, step });
  }
}
