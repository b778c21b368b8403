// The service's HTTP API. Routes are relative, so the page also works under a prefix.

import { $ } from "./dom.js";

/** Its message says what happened and what to do. `status` is 0 if the service gave no answer. */
export class Failure extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

const GONE = "The service cannot be reached. Check that gemma-serve is running, and then try again.";

function readKey() {
  const key = $("key").value.replace(/\p{Cf}/gu, "").trim(); // copying often brings invisible characters along
  if (/[^ -~]/.test(key)) throw new Failure("The API key has a character that no key can have. Paste it again.", 401);
  return key;
}

function explain({ message, param }) {
  const [, word] = message.match(/(["'].*?["']) is not one token/) ?? [];
  if (word) return `${word} is not one token for this model. Pins and edits need one: try a shorter or commoner word.`;
  const text = message.replace(`${param}: `, "");
  return text[0].toUpperCase() + text.slice(1);
}

function unreachable(error) {
  throw error instanceof TypeError ? new Failure(GONE) : error;
}

async function call(route, options = {}) {
  const key = readKey();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(route, { ...options, headers }).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401) {
    const fault = key ? "The API key was refused. Enter another" : "This service needs an API key. Enter it";
    throw new Failure(`${fault} at the top of the page.`, 401);
  }
  const { error } = await response.json().catch(() => ({}));
  throw new Failure(error?.message ? explain(error) : `The service answered with HTTP ${response.status}.`, response.status);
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

/** The chunks of a streamed reply. Each has the usage so far, or else says how much of the prompt is read. */
export async function* stream(body, signal) {
  const streamed = { ...body, stream: true, return_progress: true, stream_options: { continuous_usage_stats: true } };
  const response = await call(routeOf(body), { method: "POST", body: JSON.stringify(streamed), signal });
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
      if (chunk.error) throw new Failure(explain(chunk.error), 500);
      yield chunk;
    }
  }
  throw new Failure(GONE);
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
