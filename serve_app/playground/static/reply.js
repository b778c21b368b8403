// One reply: what was asked, what has come of it, and the one request that it may have running.

import { stream } from "./api.js";

const NOTHING = { text: "", thinking: "", calls: [], tokens: 0, promptTokens: 0, speed: 0, ending: "" };

export class Reply {
  columns = [];
  work = ""; // "writing" or "rereading", while a request runs
  reading; // how much of its prompt is read, while it is
  #stopper = new AbortController();
  #wantedLens; // asked for while it was writing

  /** `fields` are its own part of the request. `saved` is what `toJSON` gave. */
  constructor(fields, saved = {}) {
    Object.assign(this, structuredClone(NOTHING), saved, { fields });
  }

  toJSON() {
    const saved = Object.fromEntries(Object.keys(NOTHING).map((key) => [key, this[key]]));
    return { ...saved, fields: this.fields, ...(this.work === "writing" && { ending: "stopped" }) };
  }

  get asMessage() {
    const calls = this.ending === "tool_calls" && { tool_calls: this.calls };
    return { role: "assistant", content: this.text, reasoning_content: this.thinking, ...calls };
  }

  stop() {
    this.#stopper.abort();
    this.#wantedLens = undefined;
  }

  /** What it had stays until the first of the new comes, so a second failure loses nothing. */
  async write(body, onChange) {
    let first;
    await this.#run("writing", onChange, async (signal) => {
      try {
        for await (const { choices: [choice], usage, prompt_progress } of stream(body, signal)) {
          this.reading = prompt_progress;
          if (prompt_progress) {
            onChange();
            continue;
          }
          if (!first) Object.assign(this, structuredClone(NOTHING), { columns: [] });
          first ??= { time: performance.now(), tokens: usage.completion_tokens };
          this.#take(choice, usage);
          this.speed = (1000 * (this.tokens - first.tokens)) / Math.max(1, performance.now() - first.time);
          onChange();
        }
      } catch (error) {
        this.ending = signal.aborted ? "stopped" : error.status === 400 ? "refused" : "failed";
        throw error;
      }
    });
    if (this.#wantedLens) await this.reread({ ...body, ...this.#wantedLens }, onChange);
  }

  /** Reads the reply through another lens. The same request and seed give the very same tokens. */
  async reread(body, onChange) {
    this.#wantedLens = this.work === "writing" ? { lens: body.lens } : undefined;
    if (this.#wantedLens) return;
    await this.#run("rereading", onChange, async (signal) => {
      if (!body.lens) this.columns = [];
      if (!body.lens || !this.tokens) return;
      const [old, fresh] = [this.columns, []];
      for await (const { choices, prompt_progress } of stream({ ...body, max_tokens: this.tokens }, signal)) {
        if (prompt_progress) continue;
        fresh.push(...choices[0].lens);
        const stale = layersOf(fresh[0]) === layersOf(old[0]) ? old : [];
        this.columns = [...fresh, ...stale.filter((column) => column.position > fresh.at(-1).position)];
        onChange();
      }
    });
  }

  /** It takes the place of whatever was running. */
  async #run(work, onChange, request) {
    this.#stopper.abort();
    const stopper = (this.#stopper = new AbortController());
    this.work = work;
    this.reading = undefined;
    onChange();
    try {
      await request(stopper.signal);
    } catch (error) {
      if (!stopper.signal.aborted) throw error;
    } finally {
      if (stopper === this.#stopper) this.work = "";
      onChange();
    }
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

export const layersOf = (column) => column?.layers.map((cell) => cell.layer).join();
