// What the list and a job's page both show of a job: its state, its progress and its buttons.

import { call } from "./api.js";
import { el } from "./dom.js";
import * as format from "./format.js";
import { announce, showRefusal } from "./notices.js";

export const STATES = ["queued", "running", "succeeded", "failed", "cancelled"];

export const isActive = (job) => job.state === "queued" || job.state === "running";
export const jobName = (job) => `${job.kind} ${job.id.slice(0, 8)}`;

export function stateBadge(job) {
  const text = isActive(job) && job.cancel_requested ? "cancelling" : job.state;
  return el("span", { class: `badge ${job.state}` }, text);
}

export function elapsed(job) {
  const end = job.finished_at ? new Date(job.finished_at) : Date.now();
  return job.started_at && format.duration((end - new Date(job.started_at)) / 1000);
}

export function locations({ source, destination }) {
  const [first, ...others] = [source].flat();
  const more = others.length > 0 && el("span", { class: "muted" }, ` and ${others.length} more`);
  return [
    el("div", { class: "path" }, first, more),
    destination && el("div", { class: "path muted" }, "→ ", destination),
  ];
}

export function progressBar(job) {
  const { phase, done, total, unit, rate, eta_seconds: eta } = job.progress;
  const share = total ? Number(done) / Number(total) : 0;
  const isMeasured = total > 0 && !(unit === "tasks" && total === 1);
  const doneText = unit === "bytes" ? format.bytes(done) : format.compact(done);
  const speed = [
    rate > 0 && format.rate(rate, unit),
    eta !== null && `${format.duration(Math.max(eta, 1))} left`,
  ];
  return el(
    "div",
    { class: "progress" },
    el(
      "div",
      {},
      el(
        "span",
        {},
        el("b", {}, phase),
        isMeasured && ` ${doneText} of ${format.amount(total, unit)}`,
      ),
      isMeasured && el("span", {}, `${Math.floor(share * 100)}%`),
    ),
    el("progress", {
      max: 1,
      value: isMeasured && share,
      "aria-label": `${jobName(job)}: ${phase}`,
    }),
    el("div", { class: "muted" }, isMeasured && speed.filter(Boolean).join(" · ")),
  );
}

const ACTIONS = {
  Cancel: { method: "POST", path: "/cancel", warning: "What it has written will be removed." },
  Retry: { method: "POST", path: "/retry" },
  Delete: { method: "DELETE", path: "", warning: "Its record goes; its output stays." },
};

export function actionButton(verb, job, onDone) {
  const { method, path, warning } = ACTIONS[verb];
  const name = `${verb} ${jobName(job)}`;
  async function onclick({ detail: clicks }) {
    // The second half of a double click may land on the button that has replaced this one.
    if (clicks > 1 || (warning && !confirm(`${name}? ${warning}`))) return;
    showRefusal(null);
    try {
      await call(method, `v1/jobs/${job.id}${path}`);
    } catch (error) {
      showRefusal(`${verb} failed. ${error.message}`);
      return;
    }
    announce(`${name}: done`);
    onDone();
  }
  return el("button", { type: "button", "aria-label": name, onclick }, verb);
}

export const cancelOrRetry = (job, onDone) =>
  job.state !== "succeeded" && actionButton(isActive(job) ? "Cancel" : "Retry", job, onDone);
