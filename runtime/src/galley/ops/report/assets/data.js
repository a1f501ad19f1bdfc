// Unpacks the data that embedding.py put in the page.
"use strict";

const SPLIT_NAMES = { train: "Training", val: "Validation" };

async function unpack(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const lines = (await new Response(stream).text()).split("\n");
  return lines.slice(0, -1).map((line) => JSON.parse(line));
}

/** Returns a Map from each name to its curve, {steps, values}. */
function decodeCurves(encoded) {
  const curves = Object.entries(encoded).map(([name, { gaps, values }]) => {
    let step = 0;
    return [name, { steps: gaps.map((gap) => (step += gap)), values }];
  });
  return new Map(curves);
}

/** Returns all but the samples, which are unpacked when a view first needs them. */
async function loadReport() {
  const [report] = await unpack("report");
  for (const [number, run] of report.runs.entries()) {
    run.curves = decodeCurves(run.curves);
    run.number = number;
    // For each split, how many samples of each step are in samples.jsonl.
    const [logged] = await unpack(`logged-${number}`);
    run.logged = decodeCurves(logged);
  }
  return report;
}

const unpackedGroups = new Map();

/** Returns the groups of a run's split in the order of their steps. */
function loadGroups(run, split) {
  const id = `groups-${run.number}-${split}`;
  if (!unpackedGroups.has(id)) {
    unpackedGroups.set(
      id,
      unpack(id).then((groups) => groups.sort((a, b) => a.step - b.step)),
    );
  }
  return unpackedGroups.get(id);
}

function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}

/** Returns the mean reward of the groups' scored samples, or null if there are none. */
function meanReward(...groups) {
  const samples = groups.flatMap((group) => group.samples);
  const rewards = samples.map((sample) => sample.reward).filter((reward) => reward != null);
  return rewards.length ? sum(rewards) / rewards.length : null;
}
