// One reply: what was asked, what has come of it, and the one request that it may have running.

import { stream } from "./api.js";

const NOTHING = { text: "", thinking: "", calls: [], tokens: 0, promptTokens: 0, speed: 0, ending: "" };
const MISHAPS = ["stopped", "refused", "failed"];

export class Reply {
  columns = [];
  work = ""; // while it is busy: "waiting" for its model, "reading" the prompt, "writing", or "rereading" for the lens
  progress; // how much of its prompt is read, while it is
  #lens; // that its columns come from
  #stopper = new AbortController();

  /** `fields` are its own part of the request. `saved` is what `toJSON` gave. */
  constructor(fields, saved = {}) {
    Object.assign(this, structuredClone(NOTHING), saved, { fields });
  }

  toJSON() {
    const saved = Object.fromEntries(Object.keys(NOTHING).map((key) => [key, this[key]]));
    return { ...saved, fields: this.fields, ...(this.isComing && { ending: "stopped" }) };
  }

  get isComing() {
    return ["waiting", "reading", "writing"].includes(this.work);
  }

  /** It ended before it had said anything that a chat could go on from. */
  get isVoid() {
    return !this.isComing && MISHAPS.includes(this.ending) && !this.text;
  }

  get asMessage() {
    const calls = this.ending === "tool_calls" && { tool_calls: this.calls };
    return { role: "assistant", content: this.text, reasoning_content: this.thinking, ...calls };
  }

  stop() {
    this.#stopper.abort();
  }

  /**
   * `request` is the promise of a body. Tells whether the reply came to its end.
   * What it had stays until the first of the new comes, so a second failure loses nothing.
   */
  write(request, { onBegin, onChange }) {
    return this.#run("waiting", onChange, async (signal) => {
      let first;
      try {
        const body = await Promise.race([request, whenAborted(signal)]);
        this.work = "reading";
        onChange();
        for await (const { choices: [choice], usage, prompt_progress } of stream(body, signal)) {
          this.progress = prompt_progress;
          if (!prompt_progress) {
            if (!first) this.#begin(body.lens);
            this.#take(choice, usage);
            if (!first) onBegin();
            first ??= { time: performance.now(), tokens: this.tokens };
            this.speed = (1000 * (this.tokens - first.tokens)) / Math.max(1, performance.now() - first.time);
          }
          onChange();
        }
      } catch (error) {
        this.ending = signal.aborted ? "stopped" : error.status >= 400 && error.status < 500 ? "refused" : "failed";
        throw error;
      }
    });
  }

  /** Reads the reply through the body's lens, unless it has. The same request and seed give the very same tokens. */
  async reread(body, onChange) {
    if (this.isComing || !this.tokens || covers(this.#lens, body.lens)) return;
    this.#lens = body.lens;
    let isWhole = false;
    try {
      isWhole = await this.#run("rereading", onChange, (signal) => this.#readColumns(body, signal, onChange));
    } finally {
      if (!isWhole && this.#lens === body.lens) this.#lens = null;
    }
  }

  async #readColumns(body, signal, onChange) {
    if (!body.lens) return void (this.columns = []);
    const [old, fresh] = [this.columns, []];
    for await (const { choices, prompt_progress } of stream({ ...body, max_tokens: this.tokens }, signal)) {
      if (prompt_progress) continue;
      fresh.push(...choices[0].lens);
      const stale = layersOf(fresh[0]) === layersOf(old[0]) ? old : [];
      this.columns = [...fresh, ...stale.filter((column) => column.position > fresh.at(-1).position)];
      onChange();
    }
  }

  /** It takes the place of whatever was running. False if it was stopped. */
  async #run(work, onChange, request) {
    this.#stopper.abort();
    const stopper = (this.#stopper = new AbortController());
    Object.assign(this, { work, progress: undefined });
    onChange();
    try {
      await request(stopper.signal);
    } catch (error) {
      if (!stopper.signal.aborted) throw error;
    } finally {
      if (stopper === this.#stopper) this.work = "";
      onChange();
    }
    return !stopper.signal.aborted;
  }

  #begin(lens) {
    Object.assign(this, structuredClone(NOTHING), { columns: [], work: "writing" });
    this.#lens = lens;
  }

  #take({ text, delta, lens, finish_reason }, usage) {
    this.text += text ?? delta.content ?? "";
    this.thinking += delta?.reasoning_content ?? "";
    for (const { index, id, function: { name, arguments: more } } of delta?.tool_calls ?? []) {
      this.calls[index] ??= { id, type: "function", function: { name, arguments: "" } };
      this.calls[index].function.arguments += more;
    }
    this.columns.push(...(lens ?? []));
    Object.assign(this, { tokens: usage.completion_tokens, promptTokens: usage.prompt_tokens, ending: finish_reason ?? "" });
  }
}

const whenAborted = (signal) => new Promise((_, reject) => signal.addEventListener("abort", () => reject(signal.reason)));

/** Whether columns that came from one lens have all that the other would give. */
function covers(had, wanted) {
  if (!had || !wanted) return had === wanted;
  const withoutPins = (lens) => JSON.stringify({ ...lens, pinned: [] });
  return withoutPins(had) === withoutPins(wanted) && wanted.pinned.every((word) => had.pinned.includes(word));
}

export const layersOf = (column) => column?.layers.map((cell) => cell.layer).join();
