// Under the heat map: the selected cell's likeliest tokens, and the pinned words' ranks around it.

import { $, element, pinColour, svg, visible } from "./dom.js";
import { percent } from "./heatmap.js";

const WIDTH = 300, HEIGHT = 140, LEFT = 34, RIGHT = 10, TOP = 10, BOTTOM = 18;
const RANKS = ["1st", "10", "100", "1k", "10k", "100k", "1M"];
const MOST_LABELS = 6;

let shownTop;

export function showDetails(columns, { x, y }, pins, onPin) {
  const column = columns[x];
  const { layer, top } = column.layers[y];
  const after = `after “${visible(column.token)}”`;
  $("top-title").textContent = `Layer ${layer}, ${after}`;
  showTop(top, onPin);
  plot($("by-layer"), `Rank by layer, ${after}`, pins, y, column.layers.map((cell) => [cell.layer, cell]));
  plot($("by-token"), `Rank by position, in layer ${layer}`, pins, x, columns.map((c) => [c.position, c.layers[y]]));
}

function showTop(top, onPin) {
  if (top === shownTop) return; // a button that is replaced between press and release loses its click
  shownTop = top;
  const focused = [...$("top").querySelectorAll("button")].indexOf(document.activeElement);
  const buttons = top.map(({ token, probability }) =>
    element(
      "button",
      { title: "Pin this word", "--sureness": `${100 * probability}%`, click: () => onPin(token) },
      element("span", {}, visible(token)),
      percent(probability),
    ),
  );
  $("top").replaceChildren(...buttons.map((button) => element("li", {}, button)));
  buttons[focused]?.focus({ preventScroll: true });
}

/** `points` are pairs of a label and a cell. Ranks are on a log scale, the best at the top. */
function plot(figure, title, pins, selected, points) {
  figure.hidden = !pins.length;
  const across = (index) => LEFT + ((WIDTH - LEFT - RIGHT) * index) / Math.max(1, points.length - 1);
  const down = (decade) => TOP + ((HEIGHT - TOP - BOTTOM) * decade) / (RANKS.length - 1);

  const grid = RANKS.flatMap((label, decade) => [
    svg("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: down(decade), y2: down(decade) }),
    svg("text", { x: LEFT - 5, y: down(decade) + 3, "text-anchor": "end" }, label),
  ]);
  const labels = points
    .map(([label], index) => svg("text", { x: across(index), y: HEIGHT - 4, "text-anchor": "middle" }, label))
    .filter((_, index) => index % Math.ceil(points.length / MOST_LABELS) === 0);
  const here = svg("line", { class: "here", x1: across(selected), x2: across(selected), y1: TOP, y2: HEIGHT - BOTTOM });
  const lines = pins.map((word, pin) => {
    const ranks = points.map(([, cell]) => (Object.hasOwn(cell.pinned, word) ? cell.pinned[word] + 1 : null));
    const places = ranks.map((rank, index) => rank && [across(index), down(Math.log10(rank))]);
    const line = svg("g", { "--colour": pinColour(pin) }, svg("polyline", { points: places.filter(Boolean).join(" ") }));
    if (ranks[selected]) {
      const [cx, cy] = places[selected];
      line.append(svg("circle", { cx, cy, r: 3.5 }, svg("title", {}, `${word}: rank ${ranks[selected]}`)));
    }
    return line;
  });
  const attributes = { class: "plot", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title };
  figure.replaceChildren(element("figcaption", {}, title), svg("svg", attributes, ...grid, ...labels, here, ...lines));
}
