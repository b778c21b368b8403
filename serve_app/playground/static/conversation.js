// The one owner of a mode's turns, draft, pins and edits, and of its running requests. It knows nothing of the page.
//
// A turn has a question: `messages`, or in completions a `prompt`. It also has the `settings` of its replies; its `plain`
// reply, from which a chat goes on; and perhaps an `edited` one.

import { withDetail } from "./attachments.js";
import { Reply } from "./reply.js";

export const repliesOf = (turn) => [turn?.plain, turn?.edited].filter(Boolean);

export class Conversation {
  turns = [];
  draft = { text: "", files: [], results: [] }; // a result for each open call
  pins = [];
  edits = [];
  workspace = "";
  #hooks;

  /** The hooks are `describe(model)` and `readLens()`, and `onChange` and `onFailure`, which hear of all that happens. */
  constructor(saved, hooks) {
    Object.assign(this, saved);
    this.#hooks = hooks;
    const revive = (reply) => reply && new Reply(reply.fields, reply);
    this.turns = this.turns.map((turn) => ({ ...turn, plain: revive(turn.plain), edited: revive(turn.edited) }));
  }

  get last() {
    return this.turns.at(-1);
  }

  get isRunning() {
    return this.turns.flatMap(repliesOf).some((reply) => reply.work);
  }

  get canSend() {
    return !this.last?.plain.isComing;
  }

  /** The calls that have no result yet. */
  get openCalls() {
    const reply = this.turns.findLast(({ plain }) => !plain.isVoid)?.plain;
    return (!reply?.isComing && reply?.asMessage.tool_calls) || [];
  }

  /** The fields that make a reply an edited one, if there are any. */
  editFields(edits = this.edits) {
    if (!edits.length && !this.workspace) return undefined;
    const type = this.#hooks.readLens()?.type;
    const workspace = this.workspace && { workspace_off: this.workspace, lens: type && { type, top_k: 0 } }; // whose lens it uses
    return { interventions: edits.map((edit) => ({ ...edit, lens: type })), ...workspace };
  }

  /** The request for a turn, or for a question that would be the next. One with no answer could spoil all that follow. */
  bodyOf(turn, { detail, ...settings }) {
    if (!turn.messages) return { ...settings, prompt: turn.prompt };
    const earlier = this.turns.includes(turn) ? this.turns.slice(0, this.turns.indexOf(turn)) : this.turns;
    const history = earlier.filter(({ plain }) => !plain.isVoid).flatMap(({ messages, plain }) => [...messages, plain.asMessage]);
    const messages = [...settings.messages, ...history, ...turn.messages];
    return { ...settings, messages: messages.map((message) => withDetail(message, detail)) };
  }

  send(question, settings) {
    for (const reply of repliesOf(this.last)) if (reply.work === "rereading") reply.stop();
    this.turns.push({ ...question, settings, plain: new Reply({}) });
    this.runAgain(settings);
  }

  /** The last turn's settings and edited reply belong to its text, so they stay until a new text begins. */
  runAgain(settings) {
    const turn = this.last;
    turn.edited?.stop();
    if (!turn.plain.tokens) turn.settings = settings;
    this.#write(turn, turn.plain, settings, () => {
      Object.assign(turn, { settings, edited: undefined });
      this.followControls();
    });
  }

  /** Brings the last turn's edited reply, and the lens of both, into line with the edits, the pins and the lens chosen. */
  followControls() {
    this.#follow(this.last).catch(this.#hooks.onFailure);
  }

  stop() {
    for (const reply of this.turns.flatMap(repliesOf)) reply.stop();
  }

  remove(turns) {
    for (const reply of turns.flatMap(repliesOf)) reply.stop();
    this.turns = this.turns.filter((turn) => !turns.includes(turn));
    this.#hooks.onChange();
    this.followControls();
  }

  async #follow(turn) {
    if (!turn?.plain.tokens || !(await this.#hooks.describe(turn.settings.model)).enabled) return;
    if (turn !== this.last || ["waiting", "reading"].includes(turn.plain.work)) return;
    const fields = this.editFields();
    if (JSON.stringify(fields) !== JSON.stringify(turn.edited?.fields)) {
      turn.edited?.stop();
      turn.edited = fields && new Reply(fields);
      if (fields) this.#write(turn, turn.edited, turn.settings);
      this.#hooks.onChange();
    }
    const body = this.bodyOf(turn, turn.settings);
    const reread = (reply) => reply.reread({ ...body, ...reply.fields, lens: this.#lens }, this.#hooks.onChange);
    await Promise.all(repliesOf(turn).map(reread));
  }

  #write(turn, reply, settings, onBegin = () => {}) {
    const { describe, onChange, onFailure } = this.#hooks;
    const request = describe(settings.model).then(({ model, enabled }) => {
      settings.model = model; // which is not known if the question was sent before the list came
      return { ...this.bodyOf(turn, settings), ...reply.fields, lens: enabled ? this.#lens : undefined };
    });
    reply.write(request, { onBegin, onChange }).then((hasEnded) => hasEnded && this.followControls(), onFailure);
  }

  get #lens() {
    const lens = this.#hooks.readLens();
    return lens && { ...lens, pinned: this.pins };
  }
}
