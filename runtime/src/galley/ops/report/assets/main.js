// Starts the page, and switches between its views. The address's fragment names the view.
"use strict";

async function start() {
  Bokeh.set_log_level("warn");
  const report = await loadReport();
  const some = (test) => report.runs.some(test);
  const lengths = report.runs.flatMap((run) =>
    [...run.curves.values()].map(({ steps }) => steps.length),
  );
  const isOneStep = lengths.length > 0 && lengths.every((length) => length === 1);
  const available = [
    ["curves", "Curves", CurvesView, !isOneStep],
    ["values", "Metrics", ValuesView, isOneStep],
    ["samples", "Samples", SamplesView, some((run) => run.logged.size)],
    ["prompts", "Validation prompts", PromptsView, some((run) => run.logged.has("val"))],
    [
      "timeline",
      "Timeline",
      TimelineView,
      some((run) => run.timeline || Object.keys(run.phases).length),
    ],
    ["recipe", "Recipe", RecipeView, report.settings.length],
  ].filter((view) => view.at(-1));
  const [main, nav] = ["main", "views"].map((id) => document.getElementById(id));
  const views = new Map();

  /** Shows a view, which is built when first needed. `target` is what it should turn to. */
  async function open(wanted, target) {
    const [name, , View] = available.find(([each]) => each === wanted) ?? available[0];
    const isNew = !views.has(name);
    if (isNew) {
      views.set(name, new View(report, go));
      main.append(views.get(name).element);
      views.get(name).element.id = `${name}-view`;
    }
    for (const [each, view] of views) view.element.hidden = each !== name;
    for (const link of nav.children) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
    if (target) await views.get(name).show?.(target);
    else if (isNew) await views.get(name).load?.();
  }

  function go(name, target) {
    if (location.hash !== `#${name}`) location.hash = name;
    nav.querySelector(`[href="#${name}"]`)?.focus();
    return open(name, target);
  }

  fill(document.getElementById("summary"), summary(report));
  fill(document.getElementById("diagnoses"), diagnoses(report, go));
  fill(
    nav,
    available.map(([name, title]) => el("a", { href: `#${name}` }, title)),
  );
  addEventListener("hashchange", () => open(location.hash.slice(1)));
  await open(location.hash.slice(1));
  main.ariaBusy = "false";
}

start().catch((error) => {
  fill(document.getElementById("main"), el("p.notice", `This report could not be shown: ${error}`));
  throw error;
});
