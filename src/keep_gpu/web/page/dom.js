// Build elements and bring the page up to date. Nothing here parses markup, so text stays text.

export const byId = (id) => document.getElementById(id);

/** An element. Children may be nested in arrays, and those that are null or false are left out. */
export function el(tagAndClasses, attributes = {}, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes)) set(element, name, value);
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** Somebody's own words, with control characters spelt out and no effect on their neighbours. */
export function words(text, classes = "") {
  const unsafe = /[\p{Cc}\p{Zl}\p{Zp}\u202a-\u202e\u2066-\u2069]/gu;
  const spelt = (char) => `\\u${char.codePointAt(0).toString(16).padStart(4, "0")}`;
  return el(`bdi${classes}`, {}, text.replace(/[\t\r\n]/g, " ").replace(unsafe, spelt));
}

/**
 * Make `parent` hold these children. Elements are reused, so focus and selections survive, but
 * never for another `data-key`: a button must not become its neighbour's under the user's finger.
 */
export function update(parent, ...children) {
  patchChildren(parent, el("div", {}, children));
}

/** If this button has left the page, as its row has moved, focus the one that does the same, or else the page. */
export function refocus(button) {
  if (!button?.dataset.action || button.isConnected) return;
  const twin = (each) => each.dataset.key === button.dataset.key && each.dataset.action === button.dataset.action;
  ([...document.querySelectorAll("[data-action]")].find(twin) ?? byId("gpus-title")).focus({ preventScroll: true });
}

/** A group that opens. */
export const group = (key, label, content) => el("details", { "data-key": key }, el("summary", {}, label), content);

export function say(element, text) {
  update(element, text);
  element.hidden = !text;
}

function patchChildren(old, fresh) {
  const kindOf = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const spare = Map.groupBy(old.childNodes, kindOf);
  const wanted = [...fresh.childNodes].map((node) => {
    const present = spare.get(kindOf(node))?.shift();
    if (present && !present.isEqualNode(node)) patch(present, node);
    return present ?? node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  wanted.forEach((node, place) => {
    if (old.childNodes[place] !== node) old.insertBefore(node, old.childNodes[place] ?? null);
  });
}

function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name); // that is the viewer's
  }
  for (const { name, value } of fresh.attributes) set(old, name, value);
  patchChildren(old, fresh);
}

function set(element, name, value) {
  // The content security policy forbids the style attribute, but not the property.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}
