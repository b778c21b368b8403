// Shows a conversation's turns. Nodes are kept and updated, so that a click or a selection outlives a token.

import { preview, splitContent } from "./attachments.js";
import { repliesOf } from "./conversation.js";
import { element, on, setChildren, setText } from "./dom.js";
import { Markdown } from "./markdown.js";
import { describeEdit } from "./probes.js";

const ENDINGS = { length: "reached max tokens", stopped: "stopped", failed: "failed", refused: "refused" };
const BELOW_THE_END = 72; // pixels, for a reply's figures and its turn's buttons

function describeReading({ total, cache, processed, time_ms }) {
  const count = (tokens) => tokens.toLocaleString("en");
  const seconds = Math.ceil(((total - processed) / (processed - cache)) * (time_ms / 1000));
  const left = seconds > 90 ? `${Math.round(seconds / 60)} min` : `${seconds} s`;
  const parts = [`${count(processed)} of ${count(total)} tokens`, cache && `${count(cache)} cached`, seconds && `about ${left} left`];
  return `reading the prompt: ${parts.filter(Boolean).join(" · ")}`;
}

function describeWork({ work, progress, tokens, speed, ending }) {
  if (work === "waiting") return "waiting for the model";
  if (work === "reading") return progress ? describeReading(progress) : "reading the prompt";
  const lens = work === "rereading" && "reading it again through the lens";
  return [`${tokens} tokens`, speed && `${speed.toFixed(1)} tokens/s`, ENDINGS[ending], lens].filter(Boolean).join(" · ");
}

function question({ role, content }) {
  const { text, files } = splitContent(content);
  return element("p", { class: `question ${role}` }, ...files.map(preview), text);
}

/** A completion is shown raw, after its prompt. */
function completion(prompt) {
  const said = element("span", {});
  const node = element("p", { class: "raw" }, element("span", { class: "given" }, prompt), said);
  return { node, show: (text) => setText(said, text) };
}

export class Transcript {
  #views = new WeakMap(); // for each turn and reply: its node, and the function that updates it
  #follows = true; // the newest words, until its reader scrolls

  /** `actions` are `onRunAgain`, `onEdit` and `onRemove`, each of a turn. */
  constructor(node, actions) {
    Object.assign(this, { node, actions });
    for (const event of ["wheel", "touchmove", "pointerdown", "keydown"]) on(node, event, () => (this.#follows = false), { passive: true });
  }

  show(turns) {
    setChildren(this.node, turns.map((turn) => this.#updated(turn, () => this.#turn(turn), turn === turns.at(-1))));
    if (!this.#follows) return;
    const growing = [...this.node.querySelectorAll(".coming .text")].at(-1);
    if (!growing) this.node.scrollTop = this.node.scrollHeight;
    else this.node.scrollTop += growing.getBoundingClientRect().bottom + BELOW_THE_END - this.node.getBoundingClientRect().bottom;
  }

  /** From the next `show` on. */
  follow() {
    this.#follows = true;
  }

  #updated(item, create, isLast) {
    if (!this.#views.has(item)) this.#views.set(item, create());
    const { node, update } = this.#views.get(item);
    update(isLast);
    return node;
  }

  #turn(turn) {
    const button = (name, action) => element("button", { type: "button", click: () => this.actions[action](turn) }, name);
    const again = button("Run again", "onRunAgain");
    const leftOut = element("span", {}, "This is left out of the chat.");
    const buttons = element("p", { class: "actions hint" }, leftOut, again, button("Edit", "onEdit"), button("Remove", "onRemove"));
    const cards = element("div", { class: "replies" });
    const update = (isLast) => {
      setChildren(cards, repliesOf(turn).map((reply) => this.#updated(reply, () => this.#reply(turn, reply))));
      buttons.hidden = !isLast && !turn.plain.isVoid; // later replies were written from the others
      leftOut.hidden = !turn.plain.isVoid || !turn.messages;
      again.hidden = !isLast || turn.plain.isComing;
    };
    return { node: element("div", { class: "turn" }, ...(turn.messages ?? []).map(question), cards, buttons), update };
  }

  #reply(turn, reply) {
    const { interventions = [], workspace_off } = reply.fields;
    const edits = [...(workspace_off ? [`workspace off: ${workspace_off}`] : []), ...interventions.map(describeEdit)];
    const [thinking, title, work] = ["p", "b", "span"].map((tag) => element(tag, {}));
    const thought = element("details", { class: "thought" }, element("summary", {}, "Thinking"), thinking);
    const said = turn.messages ? new Markdown() : completion(turn.prompt);
    const calls = element("pre", { class: "calls" });
    const node = element(
      "article",
      { class: edits.length ? "reply edited" : "reply" },
      thought,
      element("div", { class: "text" }, said.node),
      calls,
      element("p", { class: "hint" }, title, work),
    );
    const update = () => {
      setText(thinking, reply.thinking);
      said.show(reply.text);
      setText(calls, reply.calls.map((call) => `${call.function.name}(${call.function.arguments})`).join("\n"));
      setText(title, edits.join(", ") || turn.settings.model);
      setText(work, `${title.textContent && " · "}${describeWork(reply)}`);
      [thought.hidden, calls.hidden] = [!reply.thinking, !reply.calls.length];
      node.ariaBusy = Boolean(reply.work);
      node.classList.toggle("coming", reply.isComing);
    };
    return { node, update };
  }
}
