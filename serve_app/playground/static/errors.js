// The service's errors, in the words of this page and its controls.

/** Its message says what happened and what to do. `status` is 0 if the service gave no answer. */
export class Failure extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

/** `body` is the request that was refused. */
export function explain({ message, param, code }, body) {
  const [, word] = message.match(/(["'].*?["']) is not one token/) ?? [];
  if (word) return `${word} is not one token for this model. Pins and edits need one: try a shorter or commoner word.`;
  if (code === "too_many_cells") return "That is more than the lens can read. Lower Max tokens, do not read the whole prompt, or switch the lens off.";
  const cause = message.replace(`${param}: `, "");
  const [, index, field] = param?.match(/^tools\[(\d+)\](?:\.function)?\.?(.*)/) ?? [];
  if (index) return explainTool(body.tools[index].function, Number(index) + 1, field, cause);
  const sentence = `${cause[0].toUpperCase()}${cause.slice(1)}`.replace(/\.?$/, ".");
  return [sentence, ADVICE[code]?.(body)].filter(Boolean).join(" ");
}

function explainTool({ name }, number, field, cause) {
  const tool = name ? `Tool ${number}, ${JSON.stringify(name)},` : `Tool ${number}`;
  if (cause === "Field required") return `${tool} needs a "${field}". Add it under Tools.`;
  return `${tool} has a fault${field && ` in "${field}"`}: ${cause}`;
}

function adviseOnContext({ messages = [] }) {
  const hasFiles = messages.some(({ content }) => Array.isArray(content));
  const hasHistory = messages.some(({ role }) => role === "assistant");
  const steps = ["shorten the text", hasFiles && "choose a lower Detail", hasHistory && "press Clear for a new chat"];
  return `You can ${new Intl.ListFormat("en", { type: "disjunction" }).format(steps.filter(Boolean))}.`;
}

const ADVICE = {
  context_length_exceeded: adviseOnContext,
  scan_unsupported: () => "To go on without its scans, set Detail to “Only the text of PDFs”.",
};
