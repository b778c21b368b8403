// One reply: its request, its card in the transcript, and its lens columns.

import { stream } from "./api.js";
import { element, visible } from "./dom.js";

export function describeEdit({ kind, source, target, alpha }) {
  return `${kind} ${[source, target].filter(Boolean).map(visible).join(" → ")} (${alpha})`;
}

export class Reply {
  text = "";
  tokens = 0;
  promptTokens = 0;
  columns = [];
  #thought = element("p", { class: "thought", hidden: "" });
  #said = element("span", {});
  #status = element("span", {}, "not run");

  constructor(body) {
    this.body = body;
    const title = body.interventions?.map(describeEdit).join(", ") ?? "plain";
    this.card = element(
      "article",
      { class: body.interventions ? "reply edited" : "reply" },
      this.#thought,
      element("p", { class: "text" }, element("span", { class: "given" }, body.prompt ?? ""), this.#said),
      element("p", { class: "hint" }, element("b", {}, title), " · ", this.#status),
    );
  }

  async write(lens, signal, onChange) {
    let first;
    let speed = "";
    const report = (ending) => (this.#status.textContent = `${this.tokens} tokens${speed}${ending}`);
    this.#status.textContent = "reading the prompt";
    this.card.ariaBusy = "true";
    try {
      for await (const { choices: [choice], usage } of stream({ ...this.body, lens }, signal)) {
        this.#said.textContent = this.text += choice.text ?? choice.delta.content ?? "";
        this.#thought.textContent += choice.delta?.reasoning_content ?? "";
        this.#thought.hidden = !this.#thought.textContent;
        this.columns.push(...(choice.lens ?? []));
        this.tokens = usage.completion_tokens;
        this.promptTokens = usage.prompt_tokens;
        first ??= { time: performance.now(), tokens: this.tokens };
        if (this.tokens > first.tokens) {
          const rate = (1000 * (this.tokens - first.tokens)) / Math.max(1, performance.now() - first.time);
          speed = ` · ${rate.toFixed(1)} tokens/s`;
        }
        report(choice.finish_reason === "length" ? " · reached max tokens" : "");
        onChange();
      }
    } catch (error) {
      report(signal.aborted ? " · stopped" : " · failed");
      throw error;
    } finally {
      this.card.ariaBusy = "false";
    }
  }

  /** Reads the reply through another lens. The same request and seed give the very same tokens. */
  async reread(lens, signal, onChange) {
    if (!lens) this.columns = [];
    if (!lens || !this.tokens) return onChange();
    const [old, fresh] = [this.columns, []];
    try {
      for await (const { choices } of stream({ ...this.body, lens, max_tokens: this.tokens }, signal)) {
        fresh.push(...choices[0].lens);
        const stale = layersOf(fresh[0]) === layersOf(old[0]) ? old : [];
        this.columns = [...fresh, ...stale.filter((column) => column.position > fresh.at(-1).position)];
        onChange();
      }
    } catch (error) {
      this.columns = old;
      throw error;
    }
  }
}

export const layersOf = (column) => column?.layers.map((cell) => cell.layer).join();
