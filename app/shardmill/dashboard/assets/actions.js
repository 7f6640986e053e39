// The buttons that cancel, retry and delete a job.

import { call } from "./api.js";
import { el } from "./dom.js";
import { announce, showRefusal } from "./notices.js";
import { isActive, jobName } from "./status.js";

/** A job runs again as it was asked for, however much has happened at its destination since. */
const retryWarning = ({ request: { overwrite, set_latest: setsLatest, destination, dry_run } }) =>
  dry_run
    ? null
    : (overwrite && `It replaces the output at ${destination}, even a newer one.`) ||
      (setsLatest && `It points “latest” at ${destination}, even if there is a newer step.`);

const ACTIONS = {
  Cancel: {
    route: ["POST", "/cancel"],
    waiting: "Cancelling…",
    warning: ({ kind }) =>
      kind === "watch"
        ? "It stops following the run; its finished outputs stay."
        : "What it has written will be removed.",
  },
  Retry: { route: ["POST", "/retry"], waiting: "Retrying…", warning: retryWarning },
  Delete: {
    route: ["DELETE", ""],
    waiting: "Deleting…",
    warning: () => "Its record goes; its output stays.",
  },
};

const underWay = new Set();
let failure = null;

const standing = (job) => `${job.id} ${job.state} ${job.cancel_requested} ${job.finished_at}`;

/** Take back the message of a failed action once its job has moved on, or left the page. */
export function noteJobs(jobs) {
  if (failure && !jobs.map(standing).includes(failure.standing)) dropFailure();
}

function dropFailure() {
  if (failure) showRefusal(null);
  failure = null;
}

addEventListener("tokenchange", dropFailure);
addEventListener("daemonback", dropFailure);

function showWaiting(button, verb, isWaiting) {
  button.textContent = isWaiting ? ACTIONS[verb].waiting : verb;
  button.setAttribute("aria-disabled", isWaiting);
}

export function actionButton(verb, job, onDone) {
  const [method, path] = ACTIONS[verb].route;
  const [name, key] = [`${verb} ${jobName(job)}`, `${verb} ${job.id}`];
  async function onclick({ detail: clicks, currentTarget: button }) {
    // The second half of a double click may land on the button that has replaced this one.
    if (clicks > 1 || underWay.has(key)) return;
    const warning = ACTIONS[verb].warning(job);
    if (warning && !confirm(`${name}? ${warning}`)) return;
    dropFailure();
    underWay.add(key);
    showWaiting(button, verb, true);
    try {
      await call(method, `v1/jobs/${job.id}${path}`);
      announce(`${name}: done`);
      onDone();
    } catch (error) {
      failure = { standing: standing(job) };
      showRefusal(
        error.status
          ? `${verb} failed. ${error.message}`
          : `${name} got no answer, so it may or may not have taken effect.`,
      );
    }
    underWay.delete(key);
    if (button.getAttribute("aria-label") === name) showWaiting(button, verb, false);
  }
  const button = el("button", { type: "button", "aria-label": name, onclick });
  showWaiting(button, verb, underWay.has(key));
  return button;
}

export const cancelOrRetry = (job, onDone) =>
  job.state !== "succeeded" && actionButton(isActive(job) ? "Cancel" : "Retry", job, onDone);
