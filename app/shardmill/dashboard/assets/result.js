// A finished job's result: pictures for the kinds that have them, then every other field.

import { histogram } from "./charts.js";
import { codeBlock } from "./curl.js";
import { card, el, facts, folded, table } from "./dom.js";
import * as format from "./format.js";
import { stringify } from "./json.js";
import { layoutPicture } from "./layout.js";
import { describe } from "./values.js";

const known = (value, show) => value !== null && value !== undefined && show(value);

function dataset({ type: _saidHere, documents, sequences, tokens, bytes, ...rest }) {
  const figures = [
    ["Documents", known(documents, format.number)],
    ["Sequences", sequences !== documents && known(sequences, format.number)],
    ["Tokens", known(tokens, format.number)],
    ["Size", known(bytes, format.bytes)],
  ];
  return [[card("Dataset", facts(figures, "figures"))], rest];
}

const inspection = (fields) => (fields.type === "dataset" ? dataset(fields) : checkpoint(fields));

function checkpoint({ framework, ranks, outputs, stage, dp, tp, pp, ep, ...rest }) {
  const degrees = Object.entries({ Data: dp, Tensor: tp, Pipeline: pp, Expert: ep });
  const figures = [
    ["Framework", framework],
    ["ZeRO stage", stage],
    ...degrees.map(([name, degree]) => [
      `${name} parallel`,
      (name === "Data" || degree > 1) && degree,
    ]),
    ["Parameters", known(rest.parameters, format.compact)],
    ["Size", known(rest.bytes, format.bytes)],
    ["Step", known(rest.step, format.number)],
  ];
  const sizes = Object.entries(outputs ?? {}).map(([name, size]) => [
    name,
    known(size, format.bytes),
  ]);
  const picture = layoutPicture(ranks ?? [], rest.missing_files ?? []);
  const cards = [
    card("Layout", facts(figures, "figures"), picture),
    sizes.some(([, size]) => size) && card("Size once converted", facts(sizes, "figures")),
  ];
  return [cards, rest];
}

function differences(title, rows) {
  const cells = ({ name, problem, absolute, relative }) => [
    el("span", { class: "path" }, name),
    ...(absolute === undefined
      ? [problem, "–"]
      : [absolute, relative].map((figure) =>
          figure === null ? "not finite" : format.number(figure),
        )),
  ];
  const headings = ["Tensor", "Largest difference", "Relative"];
  return rows?.length > 0 && card(title, table(title, headings, rows.map(cells)));
}

const verification = ({ different, within_tolerance: close, ...rest }) => [
  [differences("Different", different), differences("Within the tolerance", close)],
  rest,
];

function numbers(named) {
  const shown = Object.entries(named).map(([label, value]) => [label, format.number(value)]);
  return facts(shown, "figures small");
}

function metricCard([name, { histogram: bins, percentiles, ...rest }]) {
  if (!bins) return card(name, describe(rest));
  const { count, total, min, max, mean } = rest;
  // A metric that is summed over the samples, such as a table of frequencies, has a total.
  if ("total" in rest) {
    return card(
      name,
      el("p", { class: "muted" }, "One table for the whole dataset, summed over its samples."),
      numbers({ Entries: count, Total: total, "Least entry": min, "Largest entry": max }),
    );
  }
  const figures = {
    Samples: count,
    Least: min,
    Median: percentiles[50],
    Mean: mean,
    "99th percentile": percentiles[99],
    Most: max,
  };
  return card(name, el("figure", {}, histogram(name, bins)), numbers(figures));
}

function analysis({ metrics, deepspeed_config: config, ...rest }) {
  const cards = [
    el("div", { class: "pair even" }, Object.entries(metrics).map(metricCard)),
    config &&
      el(
        "section",
        { class: "card" },
        folded("For ds_config", () => codeBlock(stringify(config))),
      ),
  ];
  return [cards, rest];
}

const PICTURES = new Map(
  Object.entries({ inspect: inspection, verify: verification, analyze: analysis }),
);

/** Any pictures, and last the card of all other fields. */
export function resultCards({ kind, result }) {
  if (!result) return [];
  const { stats: _shownAbove, ...fields } = result;
  const [pictures, rest] = (!result.dry_run && PICTURES.get(kind)?.(fields)) || [[], fields];
  const raw = folded("As JSON", () => codeBlock(stringify(result)));
  return [...pictures.filter(Boolean), card("Result", describe(rest), raw)];
}
