// The list of jobs. Its filters and its place in the list are kept in the URL.

import { call, describeApi, poll, requestSchemas, url } from "./api.js";
import { el, update } from "./dom.js";
import * as format from "./format.js";
import {
  STATES,
  cancelOrRetry,
  elapsed,
  isActive,
  jobName,
  locations,
  progressBar,
  stateBadge,
} from "./status.js";

const PAGE_SIZE = 25;
const HEADINGS = ["Job", "State", "Source and destination", "Progress", "Action"];

// Links gather parameters of their own as they are passed around, and the API refuses those.
const isOurs = ([name]) => ["state", "kind", "cursor"].includes(name);
const query = () => new URLSearchParams([...new URLSearchParams(location.search)].filter(isOurs));

function linkTo(cursor) {
  const changed = query();
  if (cursor) changed.set("cursor", cursor);
  else changed.delete("cursor");
  return url(changed.size ? `?${changed}` : "");
}

function outcome(job) {
  if (job.state === "running") return progressBar(job);
  if (job.state === "queued") return el("span", { class: "muted" }, "Waiting for its turn");
  if (job.error) return el("div", { class: "fault clipped" }, job.error.detail);
  const count = job.warnings.length;
  const time = elapsed(job);
  const words =
    job.state === "succeeded" ? `Took ${time}` : time ? `Stopped after ${time}` : "Never ran";
  return [
    el("span", { class: "muted" }, words),
    count > 0 && el("span", { class: "caution" }, ` · ${count} warning${count > 1 ? "s" : ""}`),
  ];
}

function row(job, refresh) {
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
    stateBadge(job),
    locations(job.request),
    outcome(job),
    cancelOrRetry(job, refresh),
  ];
  return el(
    "tr",
    { "data-key": job.id },
    cells.map((cell) => el("td", {}, cell)),
  );
}

function nothing() {
  const [text, link, target] = query().size
    ? ["No job matches. ", "Show all jobs", ""]
    : ["No jobs yet. ", "Submit the first", "new"];
  return el("p", { class: "card empty" }, text, el("a", { href: url(target) }, link));
}

function jobTable({ jobs, next_cursor: older }, refresh) {
  const head = el(
    "tr",
    {},
    HEADINGS.map((text) => el("th", { scope: "col" }, el("span", {}, text))),
  );
  const body = el(
    "tbody",
    {},
    jobs.map((job) => row(job, refresh)),
  );
  return [
    jobs.length ? el("table", { class: "jobs" }, el("thead", {}, head), body) : nothing(),
    el(
      "nav",
      { class: "buttons", "aria-label": "More jobs" },
      query().has("cursor") && el("a", { class: "button", href: linkTo(null) }, "Newest"),
      older && el("a", { class: "button", href: linkTo(older) }, "Older"),
    ),
  ];
}

function filters(refresh) {
  const chip = (state) =>
    el(
      "label",
      { class: "chip" },
      el("input", {
        type: "checkbox",
        name: "state",
        value: state,
        checked: query().getAll("state").includes(state),
      }),
      state,
    );
  const kinds = el("select", { name: "kind", "aria-label": "Kind" }, new Option("All kinds", ""));
  describeApi().then((api) => {
    for (const kind of requestSchemas(api).keys()) {
      kinds.append(new Option(kind, kind, false, kind === query().get("kind")));
    }
  });
  const states = el(
    "div",
    { class: "chips", role: "group", "aria-label": "State" },
    STATES.map(chip),
  );
  const form = el("form", { class: "filters", autocomplete: "off" }, states, kinds);
  form.onchange = () => {
    const chosen = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
    history.replaceState(null, "", url(chosen.size ? `?${chosen}` : ""));
    refresh();
  };
  return form;
}

export function show(main) {
  document.title = "Jobs · shardmill";
  const list = el("div", { class: "live" });
  const refresh = poll(
    async () => {
      const asked = query();
      asked.set("limit", PAGE_SIZE);
      const { data } = await call("GET", `v1/jobs?${asked}`);
      update(list, jobTable(data, refresh));
      return data.jobs.some(isActive) ? 1000 : 2000;
    },
    (error) => update(list, el("p", { class: "notice error" }, error.message)),
  );
  const create = el("a", { class: "button primary", href: url("new") }, "New job");
  main.append(
    el("div", { class: "heading" }, el("h1", {}, "Jobs"), create),
    filters(refresh),
    list,
  );
}
