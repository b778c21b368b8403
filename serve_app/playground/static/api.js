// The service's HTTP API. Routes are relative, so the page also works under a prefix.

import { $ } from "./dom.js";

async function call(route, options = {}) {
  const key = $("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(route, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Error(key ? "The API key was refused." : "This service needs an API key. Enter it at the top of the page.");
  }
  const failure = await response.json().catch(() => null);
  throw new Error(failure?.error?.message ?? `The service answered with HTTP ${response.status}.`);
}

export async function get(route) {
  return (await call(route)).json();
}

/** Fails if the service would refuse these fields. Nothing is generated. */
export async function check(fields) {
  const body = { model: $("model").value, prompt: "?", max_tokens: 0, ...fields };
  await call("v1/completions", { method: "POST", body: JSON.stringify(body) });
}

const routeOf = (body) => (body.messages ? "v1/chat/completions" : "v1/completions");

/** The chunks of a streamed reply, each with the usage so far. */
export async function* stream(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { continuous_usage_stats: true } };
  const response = await call(routeOf(body), { method: "POST", body: JSON.stringify(streamed), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply had ended.");
}

/** The key is left to a variable, so that the command can be shared. */
export function asCurl(body) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quote(new URL(routeOf(body), location.href).href)}`,
    "-H 'Content-Type: application/json'",
    ...($("key").value.trim() ? ['-H "Authorization: Bearer $GEMMA_SERVE_API_KEY"'] : []),
    `-d ${quote(JSON.stringify(body, null, 2))}`,
  ].join(" \\\n  ");
}
