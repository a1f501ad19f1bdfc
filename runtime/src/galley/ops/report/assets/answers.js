// Shows a prompt, an answer or an agent's conversation. `query` is a pattern to mark, or null.
"use strict";

const [LONGEST_UNFOLDED, FOLDED_START, FOLDED_END] = [700, 280, 280];
const ANSWERS_AT_ONCE = 8;

/** Returns a pattern that finds the text as it was typed, in either case. */
function queryFor(text) {
  const literal = text.trim().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  return literal ? new RegExp(`(${literal})`, "i") : null;
}

function marked(text, query) {
  const parts = query ? text.split(query) : [text];
  return parts.map((part, at) => (at % 2 ? el("mark.found", part) : part));
}

/** Folds the middle of a long text, since an answer's end matters as much as its start. */
function textBlock(text, query, kind = "") {
  const block = el(`.text${kind}`);
  if (!text) return fill(block, el("span.muted", "(empty)"));
  const unfold = () => fill(block, marked(text, query));
  if (text.length <= LONGEST_UNFOLDED || query?.test(text)) return unfold();
  const letters = Array.from(text);
  const hidden = letters.length - FOLDED_START - FOLDED_END;
  if (hidden <= 0) return unfold();
  return fill(
    block,
    letters.slice(0, FOLDED_START).join(""),
    button(`… ${count(hidden, "more character")} …`, unfold, { class: "fold" }),
    letters.slice(-FOLDED_END).join(""),
  );
}

function captioned(caption, ...content) {
  return el(".captioned", el(".caption", caption), content);
}

/** Says where a prompt comes from. Rows count from 0, as in samples.jsonl. */
function originOf({ set, source, row }) {
  const name = source?.startsWith("/") ? source.split("/").at(-1) : source;
  return [set, name, row != null && `row ${row}`].filter(Boolean).join(" · ");
}

function question(group, query) {
  return el(
    ".question",
    captioned("Prompt", textBlock(group.prompt, query)),
    group.answer != null && captioned("Reference", textBlock(group.answer, query, ".reference")),
  );
}

function verdictOf(sample) {
  if (sample.failure != null || sample.reward == null) return "failed";
  return sample.correct == null ? "scored" : sample.correct ? "correct" : "wrong";
}

function rewardBadge(sample) {
  const verdict = verdictOf(sample);
  const sign = { failed: "! ", scored: "", correct: "✓ ", wrong: "✗ " }[verdict];
  const reward = sample.reward == null ? "left out" : formatNumber(sample.reward);
  return el(`span.badge.${verdict}`, { title: `Reward (${verdict})` }, sign + reward);
}

function isCutOff(sample) {
  return sample.stop_reason != null && !["stop", "error"].includes(sample.stop_reason);
}

function answer(sample, query) {
  const fact = (name, value) => el("span.fact", `${name} `, el("b", value));
  const parts = Object.entries(sample.reward_parts ?? {});
  return el(
    `.answer.${verdictOf(sample)}`,
    el(
      ".facts",
      rewardBadge(sample),
      sample.advantage != null && fact("advantage", formatSigned(sample.advantage)),
      parts.map(([name, part]) => fact(name, part == null ? "none" : formatNumber(part))),
      sample.response_tokens != null && el("span.fact", count(sample.response_tokens, "token")),
      isCutOff(sample) && el("span.badge.failed", `cut off: ${sample.stop_reason}`),
    ),
    sample.failure != null && el(".failure", marked(String(sample.failure), query)),
    sample.messages
      ? el(
          ".conversation",
          sample.messages.map((each) => message(each, query)),
        )
      : textBlock(sample.response, query),
    sample.sequences?.length > 0 &&
      disclosure("Tokens, with the trained ones marked", () => tokens(sample.sequences)),
    sample.extra != null && disclosure("Extra", () => textBlock(sample.extra, query)),
  );
}

function answers(samples, query) {
  return el(
    ".answers",
    paged(samples, ANSWERS_AT_ONCE, "answer", (each) => answer(each, query)),
  );
}

function message({ role, name, content, reasoning, calls }, query) {
  // A system prompt is the same in every answer, and often longer than all the rest.
  if (role === "system" && !query?.test(content)) {
    return disclosure("System prompt", () => textBlock(content, null));
  }
  return el(
    role === "assistant" ? ".message.assistant" : ".message",
    el(".role", name ? `${role}: ${name}` : role),
    el(
      "div",
      Boolean(reasoning) && textBlock(reasoning, query, ".reasoning"),
      Boolean(content) && textBlock(content, query),
      calls.map((call) => textBlock(call, query, ".call")),
    ),
  );
}

function tokens(sequences) {
  const shown = sequences.map(([prompt, ...runs], at) => [
    // The first run is the prompt, whose tool schemas would push the rest out of sight.
    disclosure(`Prompt of sequence ${at + 1}`, () => el(".text", prompt?.text)),
    el(
      ".text",
      runs.map(({ text, trained }) => (trained ? el("mark.trained", text) : text)),
    ),
  ]);
  return el(".tokens", shown);
}

/** Says how much of a split the page holds, if that is not all of it. */
function omissionNotice(run, split, groups) {
  const logged = run.logged.get(split);
  const [held, all] = [sum(groups.map((group) => group.samples.length)), sum(logged.values)];
  const steps = new Set(groups.map((group) => group.step)).size;
  return (
    held < all &&
    el(
      "p.notice",
      `This page has room for ${formatNumber(held)} of the ${count(all, "sample")} of ` +
        `${SPLIT_NAMES[split].toLowerCase()}: whole groups, from ${formatNumber(steps)} of ` +
        `${count(logged.steps.length, "step")}. All of them are in ${run.name}/samples.jsonl.`,
    )
  );
}
