// What the list and a job's page both show of a job: its state and its progress.

import { el } from "./dom.js";
import * as format from "./format.js";

export const STATES = ["queued", "running", "succeeded", "failed", "cancelled"];

export const isActive = (job) => job.state === "queued" || job.state === "running";
export const jobName = (job) => `${job.kind} ${job.id.slice(0, 8)}`;

export function stateBadge(job) {
  const text = isActive(job) && job.cancel_requested ? "cancelling" : job.state;
  return el("span", { class: `badge ${job.state}` }, text);
}

export const dryRunBadge = (job) =>
  job.request.dry_run === true && [" ", el("span", { class: "badge" }, "dry run")];

/** By the daemon's clock, and without the time between attempts. */
export const elapsed = (job) => job.started_at && format.duration(job.seconds_running);

/** A job that was set back to the queue still has what it has done. */
export const hasProgress = (job) =>
  job.state === "running" || (job.state === "queued" && job.progress.phase !== "queued");

export function locations({ source, destination }, shown = (path) => path) {
  const [first = "", ...others] = [source].flat();
  const more = others.length > 0 && el("span", { class: "muted" }, ` and ${others.length} more`);
  return [
    el("div", { class: "path", title: first }, shown(first), more),
    destination && el("div", { class: "path muted", title: destination }, "→ ", shown(destination)),
  ];
}

export function progressBar(job) {
  const { phase, done, total, unit, rate, eta_seconds: eta } = job.progress;
  if (phase === "watch") {
    const pace = job.state === "queued" ? "Waiting to resume" : "Watching";
    return el("div", { class: "muted" }, `${pace} · ${format.number(done)} converted so far`);
  }
  const share = total ? Number(done) / Number(total) : 0;
  const isMeasured = total > 0 && !(unit === "tasks" && total === 1);
  const doneText = unit === "bytes" ? format.bytes(done) : format.compact(done);
  const speed = [
    rate > 0 ? format.rate(rate, unit) : done > 0 && done < total && "No progress at the moment",
    eta !== null && `${format.duration(Math.max(eta, 1))} left`,
  ];
  const isWaiting = job.state === "queued";
  const pace = isWaiting ? "Waiting to resume" : isMeasured && speed.filter(Boolean).join(" · ");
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
      value: (isMeasured || isWaiting) && share,
      "aria-label": `${jobName(job)}: ${phase}`,
    }),
    el("div", { class: "muted" }, pace),
  );
}
