// The view that follows each validation prompt through the run.
"use strict";

const [PROMPTS_AT_ONCE, VALIDATIONS_AT_ONCE] = [50, 12];
const PROMPT_ORDERS = {
  "In the data's order": () => 0,
  "Most improved first": (a, b) => b.change - a.change,
  "Most worsened first": (a, b) => a.change - b.change,
  "Lowest last reward first": (a, b) => (a.rewards.at(-1) ?? 0) - (b.rewards.at(-1) ?? 0),
};

const VALIDATION_CHOICES = {
  "Oldest first": ({ groups }) => groups,
  "Newest first": ({ groups }) => [...groups].reverse(),
  "Only where the reward changed": ({ groups, rewards }) =>
    groups.filter((_, at) => rewards[at] !== rewards[at - 1]),
};

/** Returns each prompt with its groups by step, and their mean rewards. */
function promptsIn(groups) {
  const rowKey = ({ set, source, row }) => JSON.stringify([set, source, row]);
  // Earlier releases did not record the row, so their lines are matched by the prompt's text.
  const withRows = groups.filter((group) => group.row !== null);
  const keyByText = new Map(withRows.map((group) => [group.prompt, rowKey(group)]));
  const byKey = new Map();
  for (const group of groups) {
    const key = group.row === null ? (keyByText.get(group.prompt) ?? group.prompt) : rowKey(group);
    if (!byKey.has(key)) byKey.set(key, []);
    byKey.get(key).push(group);
  }
  return [...byKey].map(([key, own]) => {
    const rewards = own.map((group) => meanReward(group));
    const scored = rewards.filter((reward) => reward !== null);
    return { key, groups: own, rewards, change: scored.length ? scored.at(-1) - scored[0] : 0 };
  });
}

class PromptsView {
  constructor(report) {
    this.runs = report.runs;
    this.prompts = [];
    const runs = report.runs.filter((run) => run.logged.has("val"));
    const drawList = () => this.drawList();
    this.runList = dropDown(
      "Run",
      runs.map((run) => [run.number, run.label]),
      () => this.load(),
    );
    this.runList.hidden = runs.length < 2;
    this.orderList = dropDown("Order", PROMPT_ORDERS, drawList);
    this.choiceList = dropDown("Validations shown", VALIDATION_CHOICES, () => {
      this.follow(this.prompts.find(({ key }) => key === this.key));
      this.choiceList.focus();
    });
    const searching = { "aria-label": "Find a prompt", placeholder: "Find a prompt" };
    this.search = el("input.grows", { type: "search", oninput: drawList, ...searching });
    [this.notice, this.list, this.detail] = [el("div"), el(".card.prompt-list"), el(".followed")];
    this.element = el(
      "section",
      el(".controls", this.runList, this.orderList, this.search),
      this.notice,
      el(".prompts", this.list, this.detail),
    );
  }

  async show({ run, group }) {
    this.runList.value = run.number;
    await this.load(group);
  }

  /** Follows the prompt of `wantedGroup`, or else the one that was being followed. */
  async load(wantedGroup) {
    const run = this.runs[this.runList.value];
    const groups = await loadGroups(run, "val");
    if (run !== this.runs[this.runList.value]) return;
    this.prompts = promptsIn(groups);
    const rewards = this.prompts.flatMap((prompt) => prompt.rewards);
    this.lowest = rewards.reduce((a, b) => Math.min(a, b ?? a), 0);
    this.highest = rewards.reduce((a, b) => Math.max(a, b ?? a), this.lowest + 1e-9);
    fill(this.notice, omissionNotice(run, "val", groups));
    this.drawList();
    const isWanted = ({ key, groups }) =>
      wantedGroup ? groups.includes(wantedGroup) : key === this.key;
    this.follow(this.prompts.find(isWanted) ?? this.prompts[0]);
  }

  /** Draws the mean reward at each validation as a row of cells, darker for a higher reward. */
  strip({ rewards }) {
    const stops = rewards.map((reward, at) => {
      const level = (reward - this.lowest) / (this.highest - this.lowest);
      const colour = reward === null ? "transparent" : `rgb(0 158 115 / ${0.1 + 0.9 * level})`;
      return `${colour} ${(100 * at) / rewards.length}% ${(100 * (at + 1)) / rewards.length}%`;
    });
    return el("span.strip", { style: { background: `linear-gradient(to right, ${stops})` } });
  }

  drawList() {
    const query = queryFor(this.search.value);
    const isFound = ({ groups: [first] }) =>
      !query ||
      [first.prompt, first.answer ?? "", originOf(first)].some((text) => query.test(text));
    const prompts = this.prompts.filter(isFound).sort(PROMPT_ORDERS[this.orderList.value]);
    const item = (prompt) => {
      const [first, last] = [0, -1].map((at) => prompt.rewards.at(at));
      const shown = (reward) => (reward === null ? "none" : formatNumber(reward, 2));
      const content = [
        el("span.line", prompt.groups[0].prompt.slice(0, 200)),
        this.strip(prompt),
        el("span.change", `${shown(first)} → ${shown(last)}`),
      ];
      const attributes = { "aria-current": prompt.key === this.key, "data-key": prompt.key };
      return button(content, () => this.follow(prompt), attributes);
    };
    fill(
      this.list,
      el(".caption", `${count(prompts.length, "prompt")}, with the mean reward at each validation`),
      paged(prompts, PROMPTS_AT_ONCE, "prompt", item),
    );
  }

  follow(prompt) {
    if (!prompt) return void fill(this.detail);
    this.key = prompt.key;
    for (const item of this.list.querySelectorAll("[data-key]")) {
      item.setAttribute("aria-current", item.dataset.key === prompt.key);
    }
    const validation = (group) => {
      const mean = meanReward(group);
      const hasMean = group.samples.length > 1 && mean !== null;
      const when = el(
        ".when",
        el("b", `Step ${formatNumber(group.step)}`),
        hasMean && el(".muted", `mean ${formatNumber(mean, 3)}`),
      );
      // One answer a step keeps the whole run in view.
      const [first, ...others] = group.samples;
      const summary = [count(others.length, "more answer"), others.slice(0, 15).map(rewardBadge)];
      const rest = others.length > 0 && disclosure(summary, () => answers(others, null));
      return el(".validation", when, el("div", answer(first, null), rest));
    };
    const last = prompt.groups.at(-1);
    const shown = VALIDATION_CHOICES[this.choiceList.value](prompt);
    fill(
      this.detail,
      el(
        "article.card",
        el(
          ".heading",
          el("b", "Through the run"),
          el("span.muted.grows", originOf(last)),
          this.choiceList,
        ),
        question(last, null),
        paged(shown, VALIDATIONS_AT_ONCE, "validation", validation),
      ),
    );
  }
}
