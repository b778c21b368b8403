// The service's HTTP API. Routes are relative, so the page also works under a prefix.

import { $ } from "./dom.js";
import { Failure, explain } from "./errors.js";

const GONE = "The service cannot be reached. Check that gemma-serve is running, and then try again.";

function readKey() {
  const key = $("key").value.replace(/\p{Cf}/gu, "").trim(); // copying often brings invisible characters along
  if (/[^ -~]/.test(key)) throw new Failure("The API key has a character that no key can have. Paste it again.", 401);
  return key;
}

function unreachable(error) {
  throw error instanceof TypeError ? new Failure(GONE) : error;
}

/** With a body, it is a POST. */
async function call(route, body, signal) {
  const key = readKey();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const posted = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(route, { ...posted, headers, signal }).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401) {
    const fault = key ? "The API key was refused. Enter another" : "This service needs an API key. Enter it";
    throw new Failure(`${fault} at the top of the page.`, 401);
  }
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ? explain(error, body) : `The service answered with HTTP ${response.status}.`;
  throw new Failure(message, response.status);
}

export async function get(route) {
  return (await call(route)).json();
}

/** Fails if the service would refuse these fields. Nothing is generated. */
export async function check(model, fields) {
  await call("v1/completions", { model, prompt: "?", max_tokens: 0, ...fields });
}

const routeOf = (body) => (body.messages ? "v1/chat/completions" : "v1/completions");

/** The chunks of a streamed reply. Each has the usage so far, or else says how much of the prompt is read. */
export async function* stream(body, signal) {
  const streamed = { ...body, stream: true, return_progress: true, stream_options: { continuous_usage_stats: true } };
  const response = await call(routeOf(body), streamed, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(unreachable);
  let unread = "";
  for (let part = await next(); !part.done; part = await next()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Failure(explain(chunk.error, body), 500);
      yield chunk;
    }
  }
  throw new Failure(GONE);
}

/**
 * The key is left to a variable, so that the command can be shared.
 * The body goes through standard input, since Linux allows an argument only 128 KiB.
 */
export function asCurl(body) {
  const url = new URL(routeOf(body), location.href).href.replaceAll("'", "%27");
  const command = [
    `curl '${url}'`,
    "-H 'Content-Type: application/json'",
    ...($("key").value.trim() ? ['-H "Authorization: Bearer $GEMMA_SERVE_API_KEY"'] : []),
    "--data-binary @- <<'JSON'",
  ];
  return `${command.join(" \\\n  ")}\n${JSON.stringify(body, null, 2)}\nJSON\n`;
}
