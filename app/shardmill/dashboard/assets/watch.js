// A watch's steps, the newest first.

import { url } from "./api.js";
import { el, table } from "./dom.js";
import * as format from "./format.js";

const LOOKS = {
  waiting: "queued",
  converting: "running",
  converted: "succeeded",
  removed: "cancelled",
  cancelled: "cancelled",
};

export function stepsCard({ id, steps, request }) {
  const cells = ({ step, state, job, source, detail }) => [
    String(step),
    el("span", { class: `badge ${LOOKS[state] ?? "failed"}` }, state),
    job ? el("a", { href: url(`jobs/${job}`) }, el("code", {}, job.slice(0, 8))) : "–",
    [
      el("div", { class: "path", title: source }, source.split("/").at(-1)),
      detail && el("div", { class: "muted" }, format.withFieldNames(detail, Object.keys(request))),
    ],
  ];
  return el(
    "section",
    { class: "card", "data-key": "steps" },
    el("h2", {}, "Steps"),
    steps.length
      ? table("Steps", ["Step", "State", "Job", "Checkpoint"], steps.map(cells).reverse())
      : el("p", { class: "muted" }, "The run has saved no checkpoint yet."),
    el("p", {}, el("a", { href: url(`?parent=${id}`) }, "All jobs of this watch")),
  );
}
