// Every node is made here, and a string only ever becomes a text node or an attribute's value.

export const $ = (id) => document.getElementById(id);

export const on = (target, event, action, options) => target.addEventListener(event, action, options);

export function element(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (name.startsWith("--")) node.style.setProperty(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setChildren(node, children) {
  for (const old of [...node.children]) if (!children.includes(old)) old.remove();
  children.forEach((child, index) => node.children[index] === child || node.insertBefore(child, node.children[index]));
}

/** Makes a node's children from `first` on look like `wanted`. What is there already stays, with any selection in it. */
export function morph(node, wanted, first = 0) {
  while (node.childNodes.length > first + wanted.length) node.lastChild.remove();
  let old = node.childNodes[first];
  for (const child of wanted) {
    const next = old?.nextSibling;
    if (!old) node.append(child);
    else if (old instanceof Text && child instanceof Text && child.data.startsWith(old.data)) old.appendData(child.data.slice(old.length));
    else if (old.cloneNode().isEqualNode(child.cloneNode())) morph(old, [...child.childNodes]);
    else old.replaceWith(child);
    old = next;
  }
}

/** Each chip is a button that removes its item, and hands the focus to the `heir`. `onRemove` gets the items that are left. */
export function showChips(parent, items, { name, content = name, onRemove, heir }) {
  const chips = items.map((item, index) => {
    const click = () => {
      onRemove(items.toSpliced(index, 1));
      heir.focus({ preventScroll: true });
    };
    return element("button", { type: "button", class: "chip", "aria-label": `Remove ${name(item, index)}`, click }, content(item));
  });
  parent.replaceChildren(...chips);
}

/** The second half of a double click would land on whichever button has taken the first one's place. */
export function ignoreSecondClicks() {
  const ignore = (event) => {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  on(document, "click", ignore, { capture: true });
}

/** Selects a node's text, and tells whether it was copied. The newer way is kept from pages that come over plain HTTP. */
export function copy(node) {
  getSelection().selectAllChildren(node);
  on(document, "copy", (event) => {
    event.clipboardData.setData("text/plain", node.textContent);
    event.preventDefault();
  }, { once: true });
  return document.execCommand("copy");
}

export const isPartOfCharacter = (token) => token.startsWith("bytes:");

/** A token, with the white space that would be invisible made visible. */
export function visible(token) {
  if (isPartOfCharacter(token)) return "(part)";
  const shown = token.replaceAll("\n", "↵").replaceAll("\t", "⇥");
  return shown.trim() || "·".repeat(shown.length);
}

export const pinColour = (index) => `var(--pin-${index % 6})`;
