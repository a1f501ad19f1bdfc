// The top of the page: each run's main figures, and its diagnoses.
"use strict";

const MOST_FIGURES = 4;
const FIGURE_PATTERNS = [
  /^val\/accuracy$/,
  /^train\/reward$/,
  /^val\/(?!reward\/)[^/]+\/accuracy$/,
  /^train\/response_tokens$/,
];
// A policy gradient's loss says little, so these are only for runs without a reward.
const LOSS_PATTERNS = [/^val\/loss$/, /^train\/loss$/];

/** Returns the first and last value. For training, each is a mean over a twentieth of the run. */
function startAndEnd(run, metric) {
  const values = run.curves.get(metric)?.values.filter((value) => value !== null) ?? [];
  if (!values.length) return null;
  const size = metric.startsWith("val/") ? 1 : Math.ceil(values.length / 20);
  const [start, end] = [values.slice(0, size), values.slice(-size)].map((part) =>
    formatNumber(sum(part) / size, 3),
  );
  const title =
    size > 1 ? `Means over the first and the last ${size} steps` : "The first and the last value";
  return el("span", { title }, values.length > 1 && el("span.muted", `${start} → `), el("b", end));
}

function summary({ runs, settings }) {
  const metrics = [...new Set(runs.flatMap((run) => [...run.curves.keys()]))];
  const patterns = [...(metrics.includes("train/reward") ? [] : LOSS_PATTERNS), ...FIGURE_PATTERNS];
  const shown = patterns
    .flatMap((pattern) => metrics.filter((name) => pattern.test(name)))
    .slice(0, MOST_FIGURES);
  const isTimed = runs.some((run) => Object.keys(run.phases).length);
  const headings = ["last step", ...shown, ...(isTimed ? ["time a step"] : [])];
  const figures = (run) => {
    const seconds = sum(Object.values(run.phases));
    const ends = shown.map((metric) => startAndEnd(run, metric));
    return [
      el("b", formatNumber(run.last_step)),
      ...ends,
      seconds > 0 && el("b", formatSeconds(seconds)),
    ].slice(0, headings.length);
  };
  const shared = ["algorithm.name", "model.path"].flatMap((name) =>
    settings
      .filter(({ key, differs }) => key === name && !differs)
      .map(({ values }) => values[runs.findIndex((run) => run.has_recipe)]),
  );
  if (settings.some(({ key }) => key.startsWith("model.trim."))) shared.push("trimmed");
  const subtitle = shared.length > 0 && el("p.muted.subtitle", shared.join(" · "));
  if (runs.length > 1) {
    const name = (run) => [
      swatch(run.colour),
      run.label,
      !run.label.startsWith(run.name) && el("span.muted", ` ${run.name}`),
    ];
    return [
      subtitle,
      el(
        ".card.comparison",
        table(
          ["run", ...headings],
          runs.map((run) => [name(run), ...figures(run)]),
        ),
      ),
    ];
  }
  const tile = (figure, at) => figure && el(".card.tile", el(".caption", headings[at]), figure);
  return [subtitle, el(".tiles", figures(runs[0]).map(tile))];
}

function withKeysAsCode(text, keys) {
  const words = text.split(/(\w+(?:\.\w+)+(?:=\S*[^\s.,])?)/);
  return words.map((word) => (keys.includes(word.split("=")[0]) ? el("code", word) : word));
}

/** Lists what still holds at the last step, and folds away what has passed. */
function diagnoses({ runs }, go) {
  const card = ([run, diagnosis]) => {
    const { title, evidence, advice, keys, metric, first_step, last_step, is_current } = diagnosis;
    const steps =
      first_step === last_step ? `step ${first_step}` : `steps ${first_step} to ${last_step}`;
    return el(
      is_current ? "article.card.diagnosis.current" : "article.card.diagnosis",
      el(
        ".heading",
        el("b", title),
        el("span.muted.grows", runs.length > 1 && [swatch(run.colour), `${run.label}, `], steps),
        button(`Show ${metric}`, () => go("curves", { diagnosis })),
      ),
      el("p", evidence, " ", withKeysAsCode(advice, keys)),
    );
  };
  const all = runs.flatMap((run) => run.diagnoses.map((diagnosis) => [run, diagnosis]));
  const [current, past] = [true, false].map((wanted) =>
    all.filter(([, { is_current }]) => is_current === wanted),
  );
  const titles = [...new Set(past.map(([, { title }]) => title))].join("; ");
  return [
    current.map(card),
    past.length > 0 && disclosure(`Earlier in the run: ${titles}`, () => el("div", past.map(card))),
  ];
}
