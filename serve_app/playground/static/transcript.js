// Shows a conversation's turns. Nodes are kept and updated, so that a click or a selection outlives a token.

import { repliesOf } from "./conversation.js";
import { element, setChildren, setText, visible } from "./dom.js";
import { partsOf, thumbnail } from "./images.js";

const ENDINGS = { length: "reached max tokens", stopped: "stopped", failed: "failed", refused: "refused" };

export function describeEdit({ kind, source, target, alpha }) {
  return `${kind} ${[source, target].filter(Boolean).map(visible).join(" → ")} (${alpha})`;
}

function describeReading({ total, cache, processed, time_ms }) {
  const count = (tokens) => tokens.toLocaleString("en");
  const seconds = Math.ceil(((total - processed) / (processed - cache)) * (time_ms / 1000));
  const left = seconds > 90 ? `${Math.round(seconds / 60)} min` : `${seconds} s`;
  const parts = [`${count(processed)} of ${count(total)} tokens`, cache && `${count(cache)} cached`, seconds && `about ${left} left`];
  return `reading the prompt: ${parts.filter(Boolean).join(" · ")}`;
}

function describeProgress({ work, reading, tokens, speed, ending }) {
  if (work === "writing" && (ending || !tokens)) return reading ? describeReading(reading) : "reading the prompt";
  const lens = work === "rereading" && "reading it again through the lens";
  return [`${tokens} tokens`, speed && `${speed.toFixed(1)} tokens/s`, ENDINGS[ending], lens].filter(Boolean).join(" · ");
}

export class Transcript {
  #views = new WeakMap(); // for each turn and reply: its node, and the function that updates it
  #follows = true; // the words that are coming, until its reader scrolls

  constructor(node, { onRunAgain, onTakeBack }) {
    Object.assign(this, { node, onRunAgain, onTakeBack });
    for (const event of ["wheel", "touchmove", "pointerdown", "keydown"]) {
      node.addEventListener(event, () => (this.#follows = false), { passive: true });
    }
  }

  show(turns) {
    setChildren(this.node, turns.map((turn) => this.#updated(turn, () => this.#turn(turn), turn === turns.at(-1))));
    const end = this.#follows && [...this.node.querySelectorAll(".writing .end")].at(-1);
    if (!end) return;
    const [inner, outer] = [end, this.node].map((each) => each.getBoundingClientRect());
    if (inner.top < outer.top || inner.bottom + 40 > outer.bottom) this.node.scrollTop += inner.bottom + 40 - outer.bottom;
  }

  follow() {
    this.#follows = true;
    this.node.scrollIntoView({ block: "nearest" });
  }

  #updated(item, create, isLast) {
    if (!this.#views.has(item)) this.#views.set(item, create());
    const { node, update } = this.#views.get(item);
    update(isLast);
    return node;
  }

  #turn(turn) {
    const cards = element("div", { class: "replies" });
    const { text, images } = partsOf(turn.message?.content ?? "");
    const question = element("p", { class: `question ${turn.message?.role}` }, ...images.map(thumbnail), text);
    return {
      node: element("div", { class: "turn" }, ...(turn.message ? [question] : []), cards),
      update: (isLast) => setChildren(cards, repliesOf(turn).map((each) => this.#updated(each, () => this.#reply(turn, each), isLast))),
    };
  }

  #reply(turn, reply) {
    const { interventions = [], workspace_off } = reply.fields;
    const edits = [...(workspace_off ? [`workspace off: ${workspace_off}`] : []), ...interventions.map(describeEdit)];
    const [thinking, said, calls, progress] = ["p", "span", "pre", "span"].map((tag) => element(tag, {}));
    const thought = element("details", { class: "thought" }, element("summary", {}, "Thinking"), thinking);
    const again = element("button", { type: "button", click: () => this.onRunAgain(turn, reply) }, "Run again");
    const back = element("button", { type: "button", click: () => this.onTakeBack(turn) }, "Edit the question");
    const node = element(
      "article",
      { class: edits.length ? "reply edited" : "reply" },
      thought,
      element("p", { class: "text" }, element("span", { class: "given" }, turn.prompt ?? ""), said, element("span", { class: "end" })),
      calls,
      element("p", { class: "hint" }, element("b", {}, edits.join(", ") || turn.settings.model), " · ", progress, again, back),
    );
    const update = (isLast) => {
      setText(thinking, reply.thinking);
      setText(said, reply.text);
      setText(calls, reply.calls.map((call) => `${call.function.name}(${call.function.arguments})`).join("\n"));
      setText(progress, describeProgress(reply));
      [thought.hidden, calls.hidden] = [!reply.thinking, !reply.calls.length];
      again.hidden = !isLast || reply.work || !["stopped", "failed", "refused"].includes(reply.ending);
      back.hidden = again.hidden || reply !== turn.plain || repliesOf(turn).some((each) => each.tokens);
      node.ariaBusy = Boolean(reply.work);
      node.classList.toggle("writing", reply.work === "writing");
    };
    return { node, update };
  }
}
