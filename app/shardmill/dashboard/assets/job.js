// One job's page.

import { actionButton, cancelOrRetry, noteJobs } from "./actions.js";
import { call, describeApi, poll, requestSchemas, url } from "./api.js";
import { throughputPlots } from "./charts.js";
import { codeBlock, curlCommand } from "./curl.js";
import { card, el, facts, update } from "./dom.js";
import { submitted, withoutDefaults } from "./fields.js";
import { labelLinks } from "./filters.js";
import * as format from "./format.js";
import { announce } from "./notices.js";
import { resultCards } from "./result.js";
import {
  dryRunBadge,
  elapsed,
  hasProgress,
  isActive,
  jobName,
  locations,
  progressBar,
  stateBadge,
} from "./status.js";
import { describe } from "./values.js";
import { stepsCard } from "./watch.js";

function heading(job, refresh) {
  return el(
    "div",
    { class: "heading", "data-key": "heading" },
    el(
      "h1",
      {},
      job.kind,
      " ",
      el("code", {}, job.id.slice(0, 8)),
      " ",
      stateBadge(job),
      dryRunBadge(job),
    ),
    el(
      "div",
      { class: "buttons" },
      cancelOrRetry(job, refresh),
      el("a", { class: "button", href: url(`new?from=${job.id}`) }, "Edit as a new job"),
      !isActive(job) && actionButton("Delete", job, () => location.assign(url(""))),
    ),
  );
}

const notice = (style, key, title, text) =>
  el(
    "div",
    { class: `notice ${style}`, "data-key": key },
    el("div", {}, el("b", {}, title), el("p", {}, text)),
  );

function overview(job) {
  const counters = job.state === "running" ? Object.entries(job.progress.counters) : [];
  const stats = job.result?.stats;
  return el(
    "section",
    { class: "card", "aria-label": "Overview", "data-key": "overview" },
    el("div", {}, locations(job.request), labelLinks(job.labels)),
    el("div", {}, hasProgress(job) && progressBar(job)),
    facts(
      [
        ["Submitted", format.moment(job.created_at)],
        [{ running: "Running for", queued: "Has run for" }[job.state] ?? "Took", elapsed(job)],
        [
          "Parent",
          job.parent && el("a", { href: url(`jobs/${job.parent}`) }, job.parent.slice(0, 8)),
        ],
        ["Attempts", job.attempts > 1 && job.attempts],
        ["Priority", job.priority !== 0 && job.priority],
        ...counters.map(([name, count]) => [format.label(name), format.number(count)]),
        ["Read", stats && format.bytes(job.bytes_read)],
        ["Written", stats && job.bytes_written > 0 && format.bytes(job.bytes_written)],
        ["Tasks", stats && format.number(stats.tasks)],
      ],
      "figures",
    ),
  );
}

function phases(job) {
  const total = job.phases.reduce((sum, { seconds }) => sum + seconds, 0) || 1;
  const item = (name, share, text) =>
    el("li", {}, el("span", {}, name), share, el("span", { class: "muted" }, text));
  const { phase, done, total: work } = job.progress;
  const isOpen = job.started_at && job.state !== "succeeded";
  const hasEnded = job.phases.at(-1)?.name === phase || phase === "queued";
  const items = [
    ...job.phases.map(({ name, seconds }) =>
      item(
        name,
        el("progress", { max: total, value: seconds, "aria-label": `${name}: share of the time` }),
        format.duration(seconds),
      ),
    ),
    isOpen &&
      !hasEnded &&
      item(
        phase,
        el("span", {}, stateBadge(job)),
        `${work ? Math.floor((100 * done) / work) : 0}%`,
      ),
  ].filter(Boolean);
  return items.length
    ? el("ol", { class: "phases" }, items)
    : el("p", { class: "muted" }, "No phase has begun.");
}

function liveParts(job, refresh) {
  const reworded = (text) => format.withFieldNames(text, Object.keys(job.request));
  return [
    heading(job, refresh),
    job.error && notice("error", "error", job.error.title, reworded(job.error.detail)),
    job.warnings.map((text, index) =>
      notice("warning", `warning ${index}`, "Warning", reworded(text)),
    ),
    overview(job),
    job.kind === "watch" && stepsCard(job),
  ];
}

async function requestCards(job) {
  const schema = requestSchemas(await describeApi()).get(job.kind);
  const request = withoutDefaults(submitted(job), schema);
  return [
    card("Request", describe({ id: job.id, ...request })),
    card("The same job with curl", codeBlock(curlCommand(request))),
  ];
}

export function show(main, id) {
  const live = el("div", { class: "live stack" });
  const [pictures, result] = [el("div", { class: "stack" }), el("div", { class: "stack" })];
  const course = el("div", { class: "live pair" });
  const request = el("div", { class: "pair" });
  main.append(live, pictures, course, result, request);
  let job, etag;

  function receive(next) {
    id = next.id; // the URL may have had only a prefix, which can come to fit another job too
    noteJobs([next]);
    if (!job) requestCards(next).then((cards) => job && request.replaceChildren(...cards));
    else if (next.state !== job.state) announce(`${jobName(next)} is now ${next.state}`);
    if (next.finished_at !== job?.finished_at) {
      const cards = resultCards(next);
      pictures.replaceChildren(...cards.slice(0, -1));
      result.replaceChildren(...cards.slice(-1));
    }
    document.title = `${jobName(next)} ${next.state} · shardmill`;
    job = next;
  }

  // Not a long poll: a browser has only six connections to a host, for all its tabs together.
  const refresh = poll(
    async () => {
      // The rate and the time of a running job change, and its ETag does not.
      const headers = etag && job.state !== "running" ? { "If-None-Match": etag } : {};
      const answer = await call("GET", `v1/jobs/${id}`, { headers });
      etag = answer.etag;
      if (answer.data) receive(answer.data);
      update(live, liveParts(job, refresh));
      const title = job.attempts > 1 ? "Phases of the latest attempt" : "Phases";
      if (job.kind === "watch") return isActive(job) ? 1000 : 3000;
      update(course, card(title, phases(job)), card("Throughput", throughputPlots(job)));
      return isActive(job) ? 500 : 3000;
    },
    (error) => {
      job = etag = undefined;
      for (const part of [pictures, course, result, request]) part.replaceChildren();
      const back = el("a", { href: url("") }, "Show all jobs");
      document.title = "shardmill";
      update(
        live,
        error.status !== 401 && el("p", { class: "card empty" }, error.message, ". ", back),
      );
    },
  );
}
