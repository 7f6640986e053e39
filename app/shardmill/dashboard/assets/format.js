// Numbers, times and names, for people.

import { now } from "./clock.js";

const LOCALE = "en-US";
const BYTE_UNITS = ["B", "kB", "MB", "GB", "TB", "PB"];
const exactly = new Intl.NumberFormat(LOCALE, { maximumFractionDigits: 0 });
const roughly = new Intl.NumberFormat(LOCALE, { maximumSignificantDigits: 3 });
const briefly = new Intl.NumberFormat(LOCALE, { notation: "compact", maximumSignificantDigits: 3 });

export const compact = (value) => briefly.format(value);

export function number(value) {
  const isWhole = typeof value === "bigint" || Number.isInteger(value);
  if (isWhole || Math.abs(value) >= 100) return exactly.format(value);
  return Math.abs(value) < 1e-3
    ? Number(value.toPrecision(3)).toExponential()
    : roughly.format(value);
}

export function bytes(value) {
  let [size, step] = [Number(value), 0];
  for (; size >= 999.5 && step < BYTE_UNITS.length - 1; step++) size /= 1000;
  return `${roughly.format(size)} ${BYTE_UNITS[step]}`;
}

export const amount = (value, unit) =>
  unit === "bytes" ? bytes(value) : `${compact(value)} ${unit}`;

export const rate = (value, unit) => `${amount(value, unit)}/s`;

export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.max(Math.round(seconds * 1000), 0)} ms`;
  if (seconds < 9.95) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  const [minutes, hours] = [Math.floor(whole / 60), Math.floor(whole / 3600)];
  if (whole < 60) return `${whole} s`;
  return hours ? `${hours} h ${minutes % 60} min` : `${minutes} min ${whole % 60} s`;
}

export const moment = (timestamp) =>
  timestamp &&
  new Date(timestamp).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

export function age(timestamp) {
  const minutes = Math.floor((now() - new Date(timestamp)) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 2880
    ? `${Math.floor(minutes / 60)} h ago`
    : `${Math.floor(minutes / 1440)} days ago`;
}

/** `max_shard_size` becomes "Max shard size". */
export const label = (name) =>
  name
    .replaceAll("_", " ")
    .replace(/\b(dp|tp|pp|ep|eod|id)\b/g, (word) => word.toUpperCase())
    .replace("deepspeed", "DeepSpeed")
    .replace(/^./, (letter) => letter.toUpperCase());

export const flag = (name) => `--${name.replaceAll("_", "-")}`;

/** The daemon's messages speak of flags, which a page knows as these fields. */
export const withFieldNames = (text, names) =>
  text.replace(/(?<=^|[\s(`])--[a-z][a-z0-9-]*/g, (found) => {
    const name = names.find((each) => flag(each) === found);
    return name ? `“${label(name)}”` : found;
  });

const LONGEST_PATH = 80;

/** Cuts a long path in the middle, since its end is what tells it from others. */
export function shortPath(path) {
  const letters = [...path];
  if (letters.length <= LONGEST_PATH) return path;
  return [...letters.slice(0, 15), "…", ...letters.slice(16 - LONGEST_PATH)].join("");
}
