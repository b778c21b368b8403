// Positions across, layers up. A cell shows its likeliest token, and is as dark as that is likely.

import { element, pinColour, visible } from "./dom.js";
import { layersOf } from "./reply.js";

const MOVES = {
  ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1],
  Home: [-Infinity, 0], End: [Infinity, 0], PageUp: [0, Infinity], PageDown: [0, -Infinity],
};
const NEAR_THE_TOP = 5; // a pinned word that ranks better than this marks its cell

const clamp = (value, count) => Math.max(0, Math.min(value, count - 1));

export class Heatmap {
  #selected = { x: 0, y: 0 }; // indices of a column, and of one of its layers
  #wanted = { position: 0, layer: Infinity }; // what was last chosen, which outlives a change of lens
  #drawn = []; // for each column: its data, its header and its cells
  #rows = [];
  #footer;

  constructor(scroller, { onSelect, onPin }) {
    Object.assign(this, { scroller, table: scroller.querySelector("table"), onSelect, onPin });
    this.table.addEventListener("keydown", (event) => this.#onKey(event));
  }

  /** Draws only the columns that are new. */
  show({ columns, promptTokens }, band, pins) {
    const { scrollLeft, scrollWidth, clientWidth } = this.scroller;
    const hadFocus = this.table.contains(document.activeElement);
    const follows = !hadFocus && columns.length > this.#drawn.length && scrollLeft + clientWidth >= scrollWidth - 4;
    if (layersOf(columns[0]) !== layersOf(this.#drawn[0]?.column)) this.#start(columns[0]?.layers ?? [], band);
    for (const { header, cells } of this.#drawn.splice(columns.length)) {
      for (const node of [header, ...cells]) node.remove();
    }
    columns.forEach((column, x) => {
      const old = this.#drawn[x];
      if (old?.column === column && old.pins === pins) return;
      const header = element("th", { scope: "col", title: `input at position ${column.position}` }, visible(column.token));
      header.classList.toggle("given", column.position < promptTokens);
      const cells = column.layers.map((cell, y) => this.#cell(cell, x, y, pins));
      const put = (row, node, former) => (former ? former.replaceWith(node) : row.append(node));
      put(this.#footer, header, old?.header);
      cells.forEach((cell, y) => put(this.#rows[y], cell, old?.cells[y]));
      this.#drawn[x] = { column, pins, header, cells };
    });
    if (follows) this.scroller.scrollLeft = this.scroller.scrollWidth;
    if (!columns.length) return;
    const y = columns[0].layers.findLastIndex(({ layer }) => layer <= this.#wanted.layer);
    this.#mark(this.#wanted.position - columns[0].position, y, hadFocus && { preventScroll: true });
  }

  forgetSelection() {
    this.#wanted = { position: 0, layer: Infinity };
  }

  #start(cells, [first, last]) {
    const header = (text, inBand) => element("th", { scope: "row", class: inBand ? "band" : "" }, text);
    this.#rows = cells.map(({ layer }) => element("tr", {}, header(layer, first <= layer && layer <= last)));
    this.#footer = element("tr", {}, header("in"));
    this.#drawn = [];
    this.table.replaceChildren(element("tbody", {}, ...this.#rows.toReversed(), this.#footer));
  }

  #cell({ top: [best], pinned }, x, y, pins) {
    const pin = pins.findIndex((word) => pinned[word] < NEAR_THE_TOP);
    const attributes = {
      tabindex: -1,
      class: pin < 0 ? "" : "pinned",
      title: best ? `${visible(best.token)}: ${percent(best.probability)}` : "",
      "--sureness": `${100 * Math.sqrt(best?.probability ?? 0)}%`,
      "--colour": pinColour(pin),
      click: () => {
        this.#select(x, y);
        if (best) this.onPin(best.token);
      },
    };
    return element("td", attributes, best ? visible(best.token) : "");
  }

  #select(x, y) {
    this.#mark(x, y, {});
    const { position, layers } = this.#drawn[this.#selected.x].column;
    this.#wanted = { position, layer: layers[this.#selected.y].layer };
  }

  #mark(x, y, focusOptions) {
    this.#selected = { x: clamp(x, this.#drawn.length), y: clamp(y, this.#rows.length) };
    const former = this.table.querySelector("[aria-selected=true]");
    if (former) Object.assign(former, { tabIndex: -1, ariaSelected: null });
    const cell = this.#drawn[this.#selected.x].cells[this.#selected.y];
    Object.assign(cell, { tabIndex: 0, ariaSelected: "true" });
    if (focusOptions) cell.focus(focusOptions);
    this.onSelect(this.#drawn.map(({ column }) => column), this.#selected);
  }

  #onKey(event) {
    const move = MOVES[event.key];
    if (move) this.#select(this.#selected.x + move[0], this.#selected.y + move[1]);
    else if (event.key === "Enter" || event.key === " ") event.target.click();
    else return;
    event.preventDefault();
  }
}

export function percent(probability) {
  return probability < 0.001 ? "<0.1%" : `${(100 * probability).toFixed(1)}%`;
}
