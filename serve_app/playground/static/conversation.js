// The one owner of a conversation and of its running requests. It knows nothing of the page.
//
// A turn has a `message`, or in completions a `prompt`; the `settings` that it was sent with; its `plain` reply,
// from which a chat goes on; and perhaps an `edited` one.

import { Reply } from "./reply.js";

export const repliesOf = (turn) => [turn?.plain, turn?.edited].filter(Boolean);

export class Conversation {
  /** `readLens` gives the lens for a request. `onChange` and `onFailure` are told of all that happens. */
  constructor(saved, { readLens, onChange, onFailure }) {
    Object.assign(this, { readLens, onChange, onFailure });
    const revive = (reply) => reply && new Reply(reply.fields, reply);
    this.turns = saved.map((turn) => ({ ...turn, plain: revive(turn.plain), edited: revive(turn.edited) }));
  }

  toJSON() {
    return this.turns;
  }

  get last() {
    return this.turns.at(-1);
  }

  get isRunning() {
    return this.turns.flatMap(repliesOf).some((reply) => reply.work);
  }

  get canSend() {
    return this.last?.plain?.work !== "writing";
  }

  /** The calls that have no result yet. Whatever is sent next is that of the first. */
  get openCalls() {
    const index = this.turns.findLastIndex(({ plain }) => plain && plain.ending !== "refused");
    const results = this.turns.slice(index + 1).filter(({ plain }) => !plain).length;
    return this.turns[index]?.plain.asMessage.tool_calls?.slice(results) ?? [];
  }

  nextTurn(content, settings) {
    if (!settings.messages) return { prompt: content, settings };
    const [call] = this.openCalls;
    return { message: call ? { role: "tool", tool_call_id: call.id, content } : { role: "user", content }, settings };
  }

  /** A turn that is not among `turns` would be the next. One that was refused would spoil all that follow. */
  bodyOf(turn, fields) {
    const body = { ...turn.settings, ...fields, lens: this.readLens() };
    if (!turn.message) return { ...body, prompt: turn.prompt };
    const earlier = this.turns.slice(0, this.turns.includes(turn) ? this.turns.indexOf(turn) : undefined);
    const history = earlier
      .filter(({ plain }) => plain?.ending !== "refused")
      .flatMap(({ message, plain }) => (plain?.tokens ? [message, plain.asMessage] : [message]));
    return { ...body, messages: [...turn.settings.messages, ...history, turn.message] };
  }

  send(content, settings, edits) {
    const [turn, waitsForResults] = [this.nextTurn(content, settings), this.openCalls.length > 1];
    for (const reply of repliesOf(this.last)) if (reply.work === "rereading") reply.stop();
    this.turns.push(turn);
    if (!waitsForResults) this.write(turn, (turn.plain = new Reply({})));
    this.setEdits(edits);
  }

  /** The last turn gets a reply with these fields in place of its edited one; or, with null, none. */
  setEdits(fields) {
    const turn = this.last;
    if (turn?.plain) {
      turn.edited?.stop();
      turn.edited = fields ? new Reply(fields) : undefined;
      if (fields) this.write(turn, turn.edited);
    }
    this.onChange();
  }

  write(turn, reply) {
    reply.write(this.bodyOf(turn, reply.fields), this.onChange).catch(this.onFailure);
  }

  reread() {
    for (const reply of repliesOf(this.last)) {
      reply.reread(this.bodyOf(this.last, reply.fields), this.onChange).catch(this.onFailure);
    }
  }

  stop() {
    for (const reply of this.turns.flatMap(repliesOf)) reply.stop();
  }

  remove(turns) {
    for (const reply of turns.flatMap(repliesOf)) reply.stop();
    this.turns = this.turns.filter((turn) => !turns.includes(turn));
    this.onChange();
  }
}
