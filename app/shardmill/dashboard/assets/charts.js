// Plots in SVG. The drawing stretches to the page's width, while its labels stay text.

import { el, svg } from "./dom.js";
import * as format from "./format.js";
import { readout } from "./readout.js";

/** The least round number, easily halved, that is at least `value`. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}

/** `marks` are drawn in a square of 100 by 100, whose top stands for the first of `yLabels`. */
function plot(summary, xLabels, yLabels, marks) {
  const axis = (name, labels) =>
    el(
      "div",
      { class: name, "aria-hidden": "true" },
      labels.map((text) => el("span", {}, text)),
    );
  const area = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" };
  const grid = svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" });
  return el(
    "div",
    { class: "plot" },
    axis("y", yLabels),
    svg("svg", { ...area, "aria-label": summary }, grid, marks),
    axis("x", xLabels),
  );
}

/** How far along a plot an event is, from 0 to 1. */
function along({ currentTarget, clientX }) {
  const { left, width } = currentTarget.querySelector("svg").getBoundingClientRect();
  return Math.min(Math.max((clientX - left) / width, 0), 0.9999);
}

function ratePlot(samples, unit) {
  const own = samples.filter((sample) => sample.unit === unit);
  const peak = Math.max(...own.map((sample) => sample.rate));
  const [top, end] = [ceiling(peak), samples.at(-1).seconds];
  const x = (seconds) => ((100 * seconds) / end).toFixed(2);
  // A sample is the rate since the one before it; each phase is a shape of its own.
  const runs = [];
  samples.forEach((sample, index) => {
    if (sample.unit !== unit) return;
    const before = samples[index - 1];
    const y = (100 - (100 * sample.rate) / top).toFixed(2);
    if (before?.phase !== sample.phase) {
      runs.push({ phase: sample.phase, points: [[x(before?.seconds ?? 0), y]] });
    }
    runs.at(-1).points.push([x(sample.seconds), y]);
  });
  const marks = runs.map(({ phase, points }) => [
    svg(
      "polygon",
      {
        class: "area",
        points: [[points[0][0], 100], ...points, [points.at(-1)[0], 100]].join(" "),
      },
      svg("title", {}, phase),
    ),
    svg("polyline", { class: "line", points: points.join(" ") }),
  ]);
  const caption = `${runs.map(({ phase }) => phase).join(", ")}: peak ${format.rate(peak, unit)}`;
  const xLabels = ["0", format.duration(end / 2), format.duration(end)];
  const yLabels = [format.rate(top, unit), format.rate(top / 2, unit), "0"];
  const texts = samples.map(
    (each) =>
      `${format.duration(each.seconds)}: ${each.phase}, ${format.rate(each.rate, each.unit)}`,
  );
  const sampleAt = (event) => samples.findIndex(({ seconds }) => seconds >= along(event) * end);
  const picture = plot(`Throughput of ${caption}`, xLabels, yLabels, marks);
  return el(
    "figure",
    {},
    readout(`Rate in ${unit}`, picture, texts, sampleAt),
    el("figcaption", {}, caption),
  );
}

/** One plot for each unit that the job's phases count in. */
export function throughputPlots({ throughput: samples, finished_at: finished }) {
  const units = new Set(samples.filter(({ rate }) => rate > 0).map(({ unit }) => unit));
  if (units.size > 1) units.delete("tasks");
  if (units.size) return [...units].map((unit) => ratePlot(samples, unit));
  const reason = finished ? "The job ended before a rate was sampled." : "No rate yet.";
  return el("p", { class: "muted" }, reason);
}

/** Bin `i` counts the whole values from `edges[i]` up to, but without, `edges[i + 1]`. */
export function histogram(name, { edges, counts }) {
  const top = Math.max(ceiling(Math.max(...counts, 1)), 2);
  const width = 100 / counts.length;
  const last = (index) => BigInt(edges[index + 1]) - 1n;
  const texts = counts.map((count, index) => {
    const range = [...new Set([edges[index], last(index)].map(format.number))].join(" to ");
    return `${range}: ${format.number(count)} samples`;
  });
  const bars = counts.map((count, index) => {
    const height = count && Math.max((100 * count) / top, 0.8);
    return svg(
      "rect",
      { class: "bar", x: (index + 0.06) * width, width: 0.88 * width, y: 100 - height, height },
      svg("title", {}, texts[index]),
    );
  });
  const xLabels = [...new Set([edges[0], last(counts.length - 1)].map(format.number))];
  const yLabels = [top, top / 2, 0].map(format.compact);
  const picture = plot(
    `Histogram of ${name}, from ${xLabels.join(" to ")}`,
    xLabels,
    yLabels,
    bars,
  );
  return readout(name, picture, texts, (event) => Math.floor(along(event) * counts.length));
}
