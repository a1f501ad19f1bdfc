// Arithmetic on curves, each {steps, values}. A null value is one that was not finite.
"use strict";

/** Returns the index of the first of the ascending `steps` that is at least `step`. */
function firstAtLeast(steps, step) {
  let [low, high] = [0, steps.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (steps[middle] < step) low = middle + 1;
    else high = middle;
  }
  return low;
}

function nearestIndex(steps, step) {
  const after = Math.min(firstAtLeast(steps, step), steps.length - 1);
  return after > 0 && step - steps[after - 1] <= steps[after] - step ? after - 1 : after;
}

/** Returns the value at exactly this step, or undefined. */
function valueAt(curve, step) {
  const index = firstAtLeast(curve.steps, step);
  return curve.steps[index] === step ? curve.values[index] : undefined;
}

/** Returns the exponential moving average, corrected so that its start is not pulled towards 0. */
function smoothed({ steps, values }, weight) {
  let [total, share] = [0, 0];
  const averages = values.map((value) => {
    if (value === null) return null;
    total = weight * total + value;
    share = weight * share + 1;
    return total / share;
  });
  return { steps, values: averages };
}

/**
 * Returns the finite points from one step to another, and one beyond each end. Of the points in
 * each of `columns` stretches it keeps the lowest and the highest, so that every spike is drawn.
 */
function pointsToDraw({ steps, values }, from, to, columns) {
  const first = Math.max(0, firstAtLeast(steps, from) - 1);
  const end = Math.min(steps.length, firstAtLeast(steps, to) + 1);
  const size = Math.ceil((end - first) / columns);
  const points = { x: [], y: [] };
  for (let start = first; start < end; start += size) {
    let [lowest, highest] = [-1, -1];
    for (let at = start; at < Math.min(start + size, end); at++) {
      if (values[at] === null) continue;
      if (lowest < 0 || values[at] < values[lowest]) lowest = at;
      if (highest < 0 || values[at] > values[highest]) highest = at;
    }
    if (lowest < 0) continue;
    for (const at of new Set([Math.min(lowest, highest), Math.max(lowest, highest)])) {
      points.x.push(steps[at]);
      points.y.push(values[at]);
    }
  }
  return points;
}

/** Returns the band between two curves, at the steps where both are finite. */
function bandBetween(low, high) {
  const x = low.steps.filter((step, at) => low.values[at] !== null && valueAt(high, step) != null);
  return { x, y1: x.map((step) => valueAt(low, step)), y2: x.map((step) => valueAt(high, step)) };
}

/** Returns " [low, high]" if the run has an interval for the metric at this step, or else "". */
function intervalText(run, metric, step) {
  const ends = ["low", "high"].map((edge) => run.curves.get(`${metric}_${edge}`));
  const values = ends.map((curve) => curve && valueAt(curve, step));
  if (values.some((value) => value == null)) return "";
  return ` [${values.map((value) => formatNumber(value, 3)).join(", ")}]`;
}
