// A job's plan, made by the daemon without writing anything.

import { call, persist, url } from "./api.js";
import { el, facts } from "./dom.js";
import { isActive } from "./status.js";
import { describe } from "./values.js";

/** Resolves to the job once it has ended, or to null once it is no longer wanted. */
export async function outcome(job, isWanted) {
  while (isActive(job) && isWanted()) {
    job = (await persist(() => call("GET", `v1/jobs/${job.id}?wait=1`))).data;
  }
  return isWanted() ? job : null;
}

/** The field at fault: the error's own, or else the one with the longest location that it names. */
export function blamedField({ error, request }) {
  const named = Object.entries(request)
    .flatMap(([field, value]) => [value].flat().map((text) => ({ field, text })))
    .filter(({ text }) => /^(\/|\w+:\/\/)/.test(text) && error.detail.includes(text))
    .sort((one, other) => other.text.length - one.text.length);
  return error.field ?? named[0]?.field;
}

export function plan({ id, result, warnings }, reworded) {
  const { writes, removes, stats: _ofPlanning, dry_run: _saidAbove, ...figures } = result;
  const files = (value, key) =>
    Object.keys(value ?? {}).length ? describe(value, key) : "nothing";
  return el(
    "section",
    { class: "card", "aria-label": "Dry run" },
    el("h2", {}, el("a", { href: url(`jobs/${id}`) }, "Dry run"), ": nothing was changed"),
    warnings.map((text) => el("p", { class: "notice warning" }, reworded(text))),
    facts([
      ["Would remove", files(removes, "removes")],
      ["Would write", files(writes, "writes")],
    ]),
    describe(figures),
  );
}
