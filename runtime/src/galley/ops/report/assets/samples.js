// The view of samples: the groups of a step, with a filter and a search.
"use strict";

const GROUPS_AT_ONCE = 10;

function hasEqualRewards({ samples }) {
  return samples.length > 1 && samples.every(({ reward }) => reward === samples[0].reward);
}

const SAMPLE_KINDS = {
  "All answers": () => true,
  Correct: (sample) => sample.correct === true,
  Wrong: (sample) => sample.correct === false,
  "Cut off": isCutOff,
  "Without a score": (sample) => verdictOf(sample) === "failed",
  "Positive advantage": (sample) => sample.advantage > 0,
  "Negative advantage": (sample) => sample.advantage < 0,
  "Groups with equal rewards": (_, group) => hasEqualRewards(group),
};

function textsOf({ response, failure, messages = [] }) {
  const said = messages.flatMap(({ content, reasoning, calls }) => [content, reasoning, ...calls]);
  return [response, failure, ...said];
}

class SamplesView {
  constructor(report, go) {
    Object.assign(this, { go, runs: report.runs, groups: [], steps: [], step: Infinity });
    const [load, draw] = [() => this.load(), () => this.draw()];
    const runs = report.runs.filter((run) => run.logged.size);
    this.runList = dropDown(
      "Run",
      runs.map((run) => [run.number, run.label]),
      load,
    );
    this.splitList = dropDown("Split", [], load);
    this.setList = dropDown("Validation set", [], draw);
    this.slider = el("input", { type: "range", "aria-label": "Step", oninput: () => this.move(0) });
    this.stepBox = numberBox("Step number", "", {
      onchange: () => this.goToStep(numberIn(this.stepBox, Infinity)),
    });
    this.everyStep = el("input", { type: "checkbox", onchange: draw });
    this.kindList = dropDown("Kind of answer", SAMPLE_KINDS, draw);
    this.lowest = numberBox("Lowest reward", "min", { oninput: draw });
    this.highest = numberBox("Highest reward", "max", { oninput: draw });
    const searching = { "aria-label": "Search", placeholder: "Search prompts and answers" };
    this.search = el("input.grows", { type: "search", oninput: draw, ...searching });
    this.runList.hidden = runs.length < 2;
    [this.notice, this.status, this.list] = [
      el("div"),
      el("p.status", { role: "status" }),
      el("div"),
    ];
    this.element = el(
      "section",
      el(
        ".controls",
        this.runList,
        this.splitList,
        this.setList,
        el(
          ".stepper.grows",
          labelled("Step", this.stepBox),
          button("‹", () => this.move(-1), { "aria-label": "Previous step" }),
          this.slider,
          button("›", () => this.move(1), { "aria-label": "Next step" }),
        ),
        el("label", this.everyStep, "All steps"),
      ),
      el(
        ".controls",
        this.kindList,
        labelled("Reward", this.lowest, "to", this.highest),
        this.search,
      ),
      this.notice,
      this.status,
      this.list,
    );
  }

  async show({ run, split, step }) {
    this.runList.value = run.number;
    this.step = step;
    this.everyStep.checked = false;
    await this.load(split);
  }

  async load(wantedSplit = this.splitList.value) {
    const run = this.runs[this.runList.value];
    const splits = Object.keys(SPLIT_NAMES).filter((name) => run.logged.has(name));
    const split = splits.includes(wantedSplit) ? wantedSplit : splits[0];
    fill(
      this.splitList,
      splits.map((value) => el("option", { value }, SPLIT_NAMES[value])),
    );
    this.splitList.value = split;
    const groups = await loadGroups(run, split);
    if (run !== this.runs[this.runList.value] || split !== this.splitList.value) return;

    Object.assign(this, { run, split, groups });
    this.steps = [...new Set(groups.map((group) => group.step))];
    this.slider.max = Math.max(0, this.steps.length - 1);
    const sets = [...new Set(groups.map((group) => group.set).filter(Boolean))];
    fill(
      this.setList,
      el("option", { value: "" }, "All sets"),
      sets.map((set) => el("option", { value: set }, set)),
    );
    this.setList.hidden = sets.length < 2;
    fill(this.notice, omissionNotice(run, split, groups));
    this.goToStep(this.step);
  }

  move(by) {
    const at = Math.max(0, Math.min(this.steps.length - 1, this.slider.valueAsNumber + by));
    this.everyStep.checked = false;
    this.goToStep(this.steps[at] ?? Infinity);
  }

  goToStep(wanted) {
    this.slider.value = nearestIndex(this.steps, wanted);
    this.step = this.steps[this.slider.value] ?? Infinity;
    this.stepBox.value = this.steps.length ? this.step : "";
    this.slider.setAttribute("aria-valuetext", `step ${this.step}`);
    const isElsewhere = this.steps.length > 0 && Number.isFinite(wanted) && wanted !== this.step;
    this.draw(
      isElsewhere ? `This page has no samples of step ${wanted}, so here is the nearest. ` : "",
    );
  }

  /** Returns each group that has samples which pass the filter and the search, with those. */
  matches(query) {
    const [lowest, highest] = [numberIn(this.lowest, -Infinity), numberIn(this.highest, Infinity)];
    const isBounded = lowest > -Infinity || highest < Infinity;
    const inRange = ({ reward }) => !isBounded || (lowest <= reward && reward <= highest);
    const isOfKind = SAMPLE_KINDS[this.kindList.value];
    const holdsQuery = (texts) => !query || texts.some((text) => text != null && query.test(text));
    return this.groups.flatMap((group) => {
      if (this.setList.value && group.set !== this.setList.value) return [];
      const isAsked = holdsQuery([group.prompt, group.answer]);
      const samples = group.samples.filter(
        (sample) =>
          inRange(sample) && isOfKind(sample, group) && (isAsked || holdsQuery(textsOf(sample))),
      );
      return samples.length ? [{ group, samples }] : [];
    });
  }

  draw(remark = "") {
    const query = queryFor(this.search.value);
    const everywhere = this.matches(query);
    const isInScope = (group) => this.everyStep.checked || group.step === this.step;
    const found = everywhere.filter(({ group }) => isInScope(group));
    const [shown, matching, held, inPage] = [
      found,
      everywhere,
      this.groups.filter(isInScope),
      this.groups,
    ].map((groups) => sum(groups.map(({ samples }) => samples.length)));
    const where =
      this.everyStep.checked || !this.steps.length
        ? "in this page"
        : `at step ${formatNumber(this.step)}`;
    const logged = this.everyStep.checked
      ? held
      : valueAt(this.run.logged.get(this.split), this.step);
    const showEverywhere = () => {
      this.everyStep.checked = true;
      this.draw();
    };
    fill(
      this.status,
      remark,
      shown < held ? `${formatNumber(shown)} of ` : "",
      `${count(held, "answer")} ${where}, in ${count(found.length, "group")}. `,
      logged > held && `samples.jsonl has ${formatNumber(logged)} for this step. `,
      matching < inPage &&
        matching > shown &&
        button(`Show ${formatNumber(matching - shown)} more from other steps`, showEverywhere),
    );
    fill(
      this.list,
      paged(found, GROUPS_AT_ONCE, "group", (match) => this.card(match, query)),
    );
  }

  card({ group, samples }, query) {
    const mean = meanReward(group);
    const follow = () => this.go("prompts", { run: this.run, group });
    const heading = el(
      ".heading",
      el("b", `Step ${formatNumber(group.step)}`),
      el("span.muted.grows", { title: group.source }, originOf(group)),
      samples.length < group.samples.length &&
        el("span.muted", `${samples.length} of ${group.samples.length} match`),
      this.split === "train" && hasEqualRewards(group) && el("span.badge", "equal rewards"),
      mean !== null && el("span.fact", "mean reward ", el("b", formatNumber(mean, 3))),
      this.split === "val" && button("Follow this prompt", follow),
    );
    return el("article.card.group", heading, question(group, query), answers(samples, query));
  }
}
