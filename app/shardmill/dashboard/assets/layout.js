// A checkpoint's optimizer shards as a picture: what each rank holds, and how much of it is padding.

import { el, svg } from "./dom.js";
import * as format from "./format.js";
import { readout } from "./readout.js";

const MOST_BARS = 32;
const THINNEST_PERCENT = 0.6;

const isMissing = (rank) => rank.bytes === null;
const size = (rank) => (rank.elements ?? 0) + (rank.padding ?? 0);

function contents(rank) {
  if (isMissing(rank)) return "file missing";
  if (rank.elements === null) return format.bytes(rank.bytes);
  const padding = rank.padding ? ` + ${format.number(rank.padding)} padding` : "";
  return `${format.number(rank.elements)} elements${padding} · ${format.bytes(rank.bytes)}`;
}

function bar(rank, largest) {
  // A few elements of padding among billions must still be seen.
  const percent = (count) => (count ? Math.max((100 * count) / largest, THINNEST_PERCENT) : 0);
  const whole = percent(size(rank)) || 100;
  const padding = percent(rank.padding);
  const part = (style, x, width) =>
    width > 0 && svg("rect", { class: style, x: `${x}%`, width: `${width}%`, height: "100%" });
  const parts = isMissing(rank)
    ? part("missing", 0, whole)
    : [part("data", 0, whole - padding), part("padding", whole - padding, padding)];
  return el(
    "li",
    { title: rank.file },
    el("span", {}, `rank ${rank.dp}`),
    svg("svg", { "aria-hidden": "true" }, parts),
    el("span", { class: isMissing(rank) ? "fault" : "muted" }, contents(rank)),
  );
}

const about = (rank) => `rank ${rank.dp}: ${contents(rank)}`;

function tile(rank) {
  const padded = rank.elements ? "padded" : "padding";
  const style = isMissing(rank) ? "missing" : rank.padding ? padded : "data";
  return el("li", { class: style, title: about(rank), "aria-label": about(rank) });
}

function tiles(mp, shards) {
  const picture = el("ol", { class: "tiles" }, shards.map(tile));
  // Not the event's target, which under a moving finger stays the tile that it first touched.
  const tileAt = ({ clientX, clientY }) =>
    [...picture.children].indexOf(document.elementFromPoint(clientX, clientY));
  return readout(`Shards of model-parallel rank ${mp}`, picture, shards.map(about), tileAt);
}

function missingRanks(files) {
  return files.flatMap((file) => {
    const [, dp, mp] = file.match(/zero_pp_rank_(\d+)_mp_rank_(\d+)_optim_states/) ?? [];
    return dp ? [{ dp: Number(dp), mp: Number(mp), file, bytes: null }] : [];
  });
}

export function layoutPicture(present, missingFiles) {
  const ranks = [...present, ...missingRanks(missingFiles)];
  if (!ranks.length) {
    return missingFiles.length
      ? el("p", { class: "fault" }, "Files are missing, and no optimizer shard is here.")
      : el("p", { class: "muted" }, "This checkpoint is not split into optimizer shards.");
  }
  ranks.sort((one, other) => one.mp - other.mp || one.dp - other.dp);
  const slices = new Map();
  for (const rank of ranks) {
    if (!slices.has(rank.mp)) slices.set(rank.mp, []);
    slices.get(rank.mp).push(rank);
  }
  const largest = ranks.reduce((most, rank) => Math.max(most, size(rank)), 1);
  const asTiles = ranks.length > MOST_BARS;
  const key = (style, text) => el("span", {}, el("i", { class: style }), text);
  return el(
    "figure",
    { class: "layout" },
    [...slices].map(([mp, shards]) => [
      slices.size > 1 && el("h3", {}, `Model-parallel rank ${mp}`),
      asTiles
        ? tiles(mp, shards)
        : el(
            "ol",
            { class: "shards" },
            shards.map((rank) => bar(rank, largest)),
          ),
    ]),
    el(
      "figcaption",
      {},
      key("data", "elements"),
      asTiles && key("padded", "some padding"),
      key("padding", "padding"),
      ranks.some(isMissing) && key("missing", "missing"),
      `One ${asTiles ? "square" : "bar"} for each data-parallel rank's shard.`,
    ),
  );
}
