// The Markdown that chat models write, as nodes.
//
// The text is not to be trusted. It only ever becomes text nodes: HTML stays as it was written, and a link or an image is
// shown as its words and its address, so nothing can run, and nothing is fetched.

import { copy, element, morph } from "./dom.js";

const FENCE = /^(\s*)(`{3,}(?=[^`]*$)|~{3,})(.*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const UNDER_HEADER = /^ *:?-+:? *$/;
const DEEPEST = 8; // of lists and quotations

// Every repeat is bounded, or ends at the next opening mark, so that no text takes quadratic time.
const SPANS = new RegExp(
  [
    /\\(?<escaped>[*_`|#~])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]\n]*)\]\((?<address>[^()\s]+)\)/,
    /\*\*(?=\S)(?<strong>.{1,500}?)(?<=\S)\*\*(?!\*)/,
    /~~(?=\S)(?<del>.{1,500}?)(?<=\S)~~/,
    /(?<![\w*])(?<mark>[*_])(?![\s*_])(?<em>.{1,500}?)(?<![\s*_])\k<mark>(?![\w*])/, // not in 2*3*4, or in snake_case
  ].map(({ source }) => source).join("|"),
  "g",
);

/** A text that grows. Only its last two blocks can still change, so only those are read again. */
export class Markdown {
  node = element("div", { class: "markdown" });
  #text = "";
  #settled = { blocks: 0, characters: 0 };

  show(text) {
    if (text === this.#text) return;
    if (!text.startsWith(this.#text)) this.#settled = { blocks: 0, characters: 0 };
    this.#text = text;
    const lines = text.slice(this.#settled.characters).split("\n");
    const blocks = [...readBlocks(lines, 0)];
    morph(this.node, blocks.map(({ node }) => node), this.#settled.blocks);
    if (blocks.length <= 2) return;
    this.#settled.blocks += blocks.length - 2;
    this.#settled.characters += lines.slice(0, blocks.at(-3).end).join("\n").length + 1;
  }
}

/** Each block's node, and the index of the line after it. */
function* readBlocks(lines, depth) {
  const readers = [readCode, readHeading, readRule, ...(depth < DEEPEST ? [readQuotation, readList] : []), readTable, readParagraph];
  for (let start = 0; start < lines.length; ) {
    if (!lines[start].trim()) start++;
    else {
      const block = readers.reduce((found, read) => found ?? read(lines, start, depth), undefined);
      yield block;
      start = block.end;
    }
  }
}

const blocksIn = (lines, depth) => [...readBlocks(lines, depth + 1)].map(({ node }) => node);
const indentOf = (line) => line.match(/^\s*/)[0].length;
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));

/** The index of the first line from `start` on that does not belong. */
function endOf(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

function readCode(lines, start) {
  const [, indent, fence, language] = lines[start].match(FENCE) ?? [];
  if (!fence) return undefined;
  const closes = (line) => line.trim().startsWith(fence) && !line.trim().replaceAll(fence[0], "");
  const end = endOf(lines, start + 1, (line) => !closes(line));
  const code = lines.slice(start + 1, end).map((line) => dedent(line, indent.length)).join("\n");
  const click = ({ target }) => copy(target.closest("figure").querySelector("code"));
  const caption = element("figcaption", {}, language.trim(), element("button", { type: "button", click }, "Copy code"));
  return { node: element("figure", {}, caption, element("pre", {}, element("code", {}, code))), end: end + 1 };
}

function readHeading(lines, start) {
  const [, marks, text] = lines[start].match(HEADING) ?? [];
  return marks && { node: element(`h${Math.min(6, marks.length + 2)}`, {}, ...readSpans(text)), end: start + 1 };
}

function readRule(lines, start) {
  return RULE.test(lines[start]) ? { node: element("hr", {}), end: start + 1 } : undefined;
}

function readQuotation(lines, start, depth) {
  const end = endOf(lines, start, (line) => QUOTE.test(line));
  const inside = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return end > start ? { node: element("blockquote", {}, ...blocksIn(inside, depth)), end } : undefined;
}

/** An item goes on for as long as its lines are indented further than its marker. */
function readList(lines, start, depth) {
  const [first, indent, number] = lines[start].match(ITEM) ?? [];
  if (!first) return undefined;
  const node = element(number ? "ol" : "ul", {});
  for (let at = start; ; ) {
    const [marker, , its] = lines[at]?.match(ITEM) ?? [];
    if (!marker || !its !== !number || RULE.test(lines[at])) return { node, end: at };
    const end = endOf(lines, at + 1, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    const inside = [lines[at].slice(marker.length), ...lines.slice(at + 1, end).map((line) => dedent(line, marker.length))];
    node.append(element("li", its ? { value: its } : {}, ...blocksIn(inside, depth)));
    at = end;
  }
}

const cellsOf = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
const beginsTable = (lines, at) => lines[at + 1]?.includes("|") && cellsOf(lines[at + 1]).every((cell) => UNDER_HEADER.test(cell));

function readTable(lines, start) {
  if (!beginsTable(lines, start)) return undefined;
  const end = endOf(lines, start + 2, (line) => line.includes("|"));
  const row = (line, tag) => element("tr", {}, ...cellsOf(line).map((cell) => element(tag, {}, ...readSpans(cell.trim()))));
  return { node: element("table", {}, row(lines[start], "th"), ...lines.slice(start + 2, end).map((line) => row(line, "td"))), end };
}

function readParagraph(lines, start) {
  const interrupts = (line, at) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((block) => block.test(line)) || beginsTable(lines, at);
  const end = endOf(lines, start + 1, (line, at) => line.trim() && !interrupts(line, at));
  return { node: element("p", {}, ...readSpans(lines.slice(start, end).join("\n"))), end };
}

function readSpans(text) {
  const nodes = [];
  let end = 0;
  for (const { 0: whole, index, groups } of text.matchAll(SPANS)) {
    nodes.push(text.slice(end, index), readSpan(groups));
    end = index + whole.length;
  }
  return [...nodes, text.slice(end)];
}

function readSpan({ escaped, code, label, address, ...styles }) {
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (address) return element("span", {}, ...readSpans(label), element("span", { class: "address" }, ` (${address})`));
  const tag = ["strong", "del", "em"].find((name) => styles[name]);
  return element(tag, {}, ...readSpans(styles[tag]));
}
