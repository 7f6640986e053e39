// The list of jobs. Its filters and its place in the list are kept in the URL.

import { cancelOrRetry, noteJobs } from "./actions.js";
import { call, poll, url } from "./api.js";
import { el, head, row, update } from "./dom.js";
import { filters, labelLinks, query } from "./filters.js";
import * as format from "./format.js";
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

const PAGE_SIZE = 25;
const HEADINGS = ["Job", "State", "Source and destination", "Progress", "Action"];

function linkTo(cursor) {
  const changed = query();
  if (cursor) changed.set("cursor", cursor);
  else changed.delete("cursor");
  return url(changed.size ? `?${changed}` : "");
}

function outcome(job) {
  if (hasProgress(job)) return progressBar(job);
  if (job.state === "queued") return el("span", { class: "muted" }, "Waiting for its turn");
  if (job.error) {
    const text = format.withFieldNames(job.error.detail, Object.keys(job.request));
    const brief = text.replace(/\S+/g, format.shortPath).replace(/^(.{160}\S*)\s.{20,}/su, "$1 …");
    return el("div", { class: "fault clipped", title: text }, brief);
  }
  const count = job.warnings.length;
  const time = elapsed(job);
  const words =
    job.state === "succeeded" ? `Took ${time}` : time ? `Stopped after ${time}` : "Never ran";
  return [
    el("span", { class: "muted" }, words),
    count > 0 && el("span", { class: "caution" }, ` · ${count} warning${count > 1 ? "s" : ""}`),
  ];
}

function jobRow(job, refresh) {
  const link = el(
    "a",
    { href: url(`jobs/${job.id}`), "aria-label": jobName(job) },
    el("b", {}, job.kind),
    " ",
    el("code", {}, job.id.slice(0, 8)),
  );
  const when = { class: "muted", datetime: job.created_at, title: format.moment(job.created_at) };
  const cells = [
    [link, el("time", when, format.age(job.created_at))],
    [stateBadge(job), dryRunBadge(job)],
    [locations(job.request, format.shortPath), labelLinks(job.labels)],
    outcome(job),
    cancelOrRetry(job, refresh),
  ];
  return row(cells, { "data-key": job.id });
}

function nothing() {
  const [text, link, target] = query().size
    ? ["No job matches. ", "Show all jobs", ""]
    : ["No jobs yet. ", "Submit the first", "new"];
  return el("p", { class: "card empty" }, text, el("a", { href: url(target) }, link));
}

function jobTable({ jobs, next_cursor: older }, refresh) {
  const headings = HEADINGS.map((text) => el("span", {}, text));
  const body = el(
    "tbody",
    {},
    jobs.map((job) => jobRow(job, refresh)),
  );
  return [
    jobs.length ? el("table", { class: "jobs" }, head(headings), body) : nothing(),
    el(
      "nav",
      { class: "buttons", "aria-label": "More jobs" },
      query().has("cursor") && el("a", { class: "button", href: linkTo(null) }, "Newest"),
      older && el("a", { class: "button", href: linkTo(older) }, "Older"),
    ),
  ];
}

export function show(main) {
  document.title = "Jobs · shardmill";
  const list = el("div", { class: "live" });
  const refresh = poll(
    async () => {
      const asked = query();
      asked.set("limit", PAGE_SIZE);
      const { data } = await call("GET", `v1/jobs?${asked}`);
      noteJobs(data.jobs);
      update(list, jobTable(data, refresh));
      return data.jobs.some(isActive) ? 1000 : 2000;
    },
    ({ status, message }) =>
      update(list, status !== 401 && el("p", { class: "notice error" }, message)),
  );
  const create = el("a", { class: "button primary", href: url("new") }, "New job");
  main.append(
    el("div", { class: "heading" }, el("h1", {}, "Jobs"), create),
    filters(refresh),
    list,
  );
}
