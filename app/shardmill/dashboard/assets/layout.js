// A checkpoint's shards as a picture: what each rank holds, and how much of it is padding.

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

// As DeepSpeed, torch's DCP and verl name the files of a rank.
const RANK_FILES = [
  /zero_pp_rank_(\d+)_mp_rank_(\d+)_optim_states/,
  /__(\d+)_\d+\.distcp$/,
  /_world_size_\d+_rank_(\d+)\.pt$/,
];

function missingRanks(files) {
  return files.flatMap((file) => {
    const [, dp, mp = 0] = RANK_FILES.map((pattern) => file.match(pattern)).find(Boolean) ?? [];
    return dp ? [{ dp: Number(dp), mp: Number(mp), file, bytes: null }] : [];
  });
}

export function layoutPicture(present, missingFiles) {
  // A rank may have several files, and is drawn as missing if it lacks any.
  const every = [...present, ...missingRanks(missingFiles)];
  const ranks = [...new Map(every.map((rank) => [`${rank.mp} ${rank.dp}`, rank])).values()];
  if (!ranks.length) {
    return missingFiles.length
      ? el("p", { class: "fault" }, "Files are missing; the result below names them.")
      : el("p", { class: "muted" }, "This checkpoint is not split by rank.");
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
      ranks.some((rank) => rank.padding) && key("padding", "padding"),
      ranks.some(isMissing) && key("missing", "missing"),
      `One ${asTiles ? "square" : "bar"} for each rank's shard.`,
    ),
  );
}
