// Shows any JSON value, so that a field which a later daemon adds needs no change here.

import { el, facts, folded, table } from "./dom.js";
import * as format from "./format.js";

const MOST_SHOWN = 20;
const IDENTIFIER = /(^|_)(id|seed)$/;

const isRecord = (value) => value !== null && typeof value === "object" && !Array.isArray(value);
const isEmpty = (value) =>
  value === null || (typeof value === "object" && !Object.keys(value).length);

/** Names from a user's files, such as a parameter's, stay as they are. */
const title = (key) => (/^[a-z_]+$/.test(key) ? format.label(key) : key);

function list(items, key) {
  if (items.every((item) => typeof item === "number")) {
    return `[${items.join(", ")}]`;
  }
  if (!items.every(isRecord)) {
    return el(
      "ul",
      {},
      items.map((item) => el("li", {}, describe(item, key))),
    );
  }
  const columns = [...new Set(items.flatMap(Object.keys))];
  const rows = items.map((item) => columns.map((column) => describe(item[column] ?? null, column)));
  return table(title(key), columns.map(title), rows);
}

function record(entries) {
  return facts(
    entries.map(([key, value]) => [title(key), !isEmpty(value) && describe(value, key)]),
  );
}

export function describe(value, key = "") {
  if (value === null) return "–";
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value === "string") return el("span", { class: value.includes("/") && "path" }, value);
  if (typeof value !== "object") {
    if (/(^|_)bytes($|_)/.test(key)) return format.bytes(value);
    return IDENTIFIER.test(key) || !Number.isInteger(value) ? String(value) : format.number(value);
  }
  const items = isRecord(value) ? Object.entries(value) : value;
  const build = () => (isRecord(value) ? record(items) : list(items, key));
  const isLong = key && items.length > MOST_SHOWN;
  return isLong ? folded(`${format.number(items.length)} entries`, build) : build();
}
