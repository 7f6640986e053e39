// The curl command that submits a job.

import { url } from "./api.js";
import { el } from "./dom.js";
import { stringify } from "./json.js";
import { announce } from "./notices.js";
import { needsToken } from "./settings.js";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

const authorization = () => (needsToken() ? ['-H "Authorization: Bearer $SHARDMILL_TOKEN"'] : []);

/** Asks again for as long as the job has not ended, and stops at an error. */
export const waitingLoop = () =>
  [
    `while job=$(curl -fsS ${[...authorization(), quoted(url("v1/jobs/"))].join(" ")}"$ID?wait=60") &&`,
    `  printf %s "$job" | grep -q '"finished_at":null'; do :; done`,
    `printf '%s\\n' "$job"`,
  ].join("\n");

export const curlCommand = (request) =>
  [
    `curl ${quoted(url("v1/jobs"))}`,
    ...authorization(),
    "-H 'Content-Type: application/json'",
    `-d ${quoted(stringify(request, "  "))}`,
  ].join(" \\\n  ");

async function copy({ target: button }) {
  const code = button.parentElement.querySelector("pre");
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // There is no clipboard API on plain HTTP to another machine.
    getSelection().selectAllChildren(code);
    if (!document.execCommand("copy")) return;
  }
  button.textContent = "Copied";
  announce("Copied");
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

export const codeBlock = (text) =>
  el(
    "div",
    { class: "code" },
    el("button", { type: "button", onclick: copy }, "Copy"),
    el("pre", { tabindex: 0 }, text),
  );
