// Calls the daemon's HTTP API, once or again and again.

import { setClock } from "./clock.js";
import { parse, stringify } from "./json.js";
import { showAway, showRefusal } from "./notices.js";
import { askForToken, noteTokenNeeded, token, tokenChange } from "./settings.js";

export const ROOT = new URL("..", import.meta.url);
export const url = (path) => new URL(path, ROOT).href;

const TIMEOUT_MS = { GET: 8_000, other: 60_000 };
const SLOWEST_POLL_MS = 5_000;
const NO_ANSWER = "The daemon is not answering.";

export class ApiError extends Error {
  /** `status` is 0 if no answer came. `errors` holds the faults of single fields. */
  constructor(status, detail, errors = []) {
    super(detail);
    Object.assign(this, { status, errors });
  }

  get isPassing() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

/**
 * Returns `{data, etag}`; `data` is null for an answer without a body, such as 304.
 * If a token is needed, the user is asked for one, unless `asks` is false.
 */
export async function call(method, path, { body, headers, asks = true } = {}) {
  let response, text;
  try {
    response = await fetch(url(path), {
      method,
      cache: "no-store",
      body: body && stringify(body),
      headers: {
        ...headers,
        ...(body && { "Content-Type": "application/json" }),
        ...(token() && { Authorization: `Bearer ${token()}` }),
      },
      signal: AbortSignal.timeout(TIMEOUT_MS[method] ?? TIMEOUT_MS.other),
    });
    text = await response.text();
  } catch {
    throw new ApiError(0, NO_ANSWER);
  }
  setClock(response.headers.get("Date"));
  // A proxy before the daemon may answer with a page of its own.
  const isJson = /json/.test(response.headers.get("Content-Type"));
  const data = isJson && text ? parse(text) : null;
  if ((response.ok && data) || response.status === 204 || response.status === 304) {
    return { data, etag: response.headers.get("ETag") };
  }
  if (!data?.detail) throw new ApiError(0, `${NO_ANSWER} (HTTP ${response.status})`);
  if (response.status === 401) {
    noteTokenNeeded();
    if (asks)
      askForToken(token() ? "The daemon refused that token." : "This daemon needs a token.");
  }
  const sentence = data.detail.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase());
  throw new ApiError(response.status, sentence, data.errors);
}

/** Resolves to what `attempt` returns, and meanwhile says what is in the way. */
export async function persist(attempt) {
  for (let pause = 500; ; pause = Math.min(pause * 2, SLOWEST_POLL_MS)) {
    try {
      const value = await attempt();
      showAway(null);
      return value;
    } catch (error) {
      if (error.status === 401) {
        showAway(null);
        showRefusal("This daemon needs a token: choose Token, above.");
        await tokenChange();
        showRefusal(null);
      } else if (error.isPassing) {
        showAway(error.message.replace(/(?<![.)])$/, "."));
        await new Promise((resolve) => setTimeout(resolve, pause));
      } else {
        showAway(null);
        throw error;
      }
    }
  }
}

/**
 * Run `step` for as long as the page is in view. It returns the milliseconds until its next turn.
 * Returns a function that brings the next turn forward.
 */
export function poll(step, onRefusal) {
  let wake = () => {};
  const refresh = () => wake();
  // What a token gave access to leaves the screen with it.
  const guarded = () =>
    step().catch((error) => {
      if (error.status === 401) onRefusal(error);
      throw error;
    });
  addEventListener("tokenchange", refresh);
  document.addEventListener("visibilitychange", refresh);
  (async () => {
    while (true) {
      const woken = new Promise((resolve) => (wake = resolve));
      const pause = await persist(guarded).catch((error) => {
        if (!(error instanceof ApiError)) throw error;
        onRefusal(error);
        return SLOWEST_POLL_MS;
      });
      const timer = document.hidden ? undefined : setTimeout(wake, pause);
      await woken;
      clearTimeout(timer);
    }
  })();
  return refresh;
}

/** The cheapest call that needs a token, if the daemon has any. */
export const tryToken = (options) => call("GET", "v1/jobs?limit=1", options);

export const describeApi = async () => (await persist(() => call("GET", "openapi.json"))).data;

/** Each kind of job, with the schema of its request. */
export function requestSchemas({ components: { schemas } }) {
  const each = schemas.JobRequest.oneOf.map(({ $ref }) => schemas[$ref.split("/").pop()]);
  return new Map(each.map((schema) => [schema.properties.kind.const, schema]));
}
