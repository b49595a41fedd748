// Builds elements. Every string becomes a text node, so nothing that a peer sent can become markup.

const byId = (id) => document.getElementById(id);

/** Spells out what would be invisible or would reorder its neighbours: controls, line breaks, direction overrides. */
function printable(text) {
  return String(text).replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (char) => {
    const code = char.codePointAt(0);
    return code < 256 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16).padStart(4, "0")}`;
  });
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : new Text(printable(child))));
}

/** el("p.note.small", {title: "…", onclick, style: {left: "5%"}}, "text", child, [more]) */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.className = classes.join(" ").trim();
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value);
    else if (name.startsWith("on")) node[name] = value;
    else if (value !== undefined && value !== null) node.setAttribute(name, printable(value));
  }
  for (const child of nodes(children)) node.append(child);
  return node;
}

/** Changes only what differs, so the reader keeps the focus, the selected text and a click that is under way. */
function fill(node, ...children) {
  const wanted = nodes(children);
  const identity = (child, index) => child.dataset?.key ?? `${child.nodeName} ${index}`;
  const keyed = (some) => {
    let index = 0;
    return some.map((child) => [identity(child, child.dataset?.key ? 0 : index++), child]);
  };
  const present = new Map(keyed([...node.childNodes]));
  const result = keyed(wanted).map(([key, child]) => {
    const old = present.get(key);
    present.delete(key);
    return old?.nodeName === child.nodeName ? update(old, child) : child;
  });
  const staying = new Set(result);
  for (const child of [...node.childNodes]) if (!staying.has(child)) child.remove();
  let next = node.firstChild;
  for (const child of result) {
    if (child === next) next = next.nextSibling;
    else node.insertBefore(child, next);
  }
}

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    // The page's security policy forbids setting a style as an attribute.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  old.onclick = fresh.onclick;
  fill(old, [...fresh.childNodes]);
  return old;
}

/** h2scope's own words, in which `this` is code. Nothing that can quote the wire goes through here. */
function prose(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? el("code", part) : part));
}

function preformatted(text) {
  const node = el("pre");
  node.textContent = text.split("\n").map(printable).join("\n");
  return node;
}

const unfolded = new Map();

/** A <details> that stays as the reader left it. */
function foldable(selector, key, openAtFirst, summary, ...body) {
  const onclick = ({ currentTarget }) => unfolded.set(key, !currentTarget.parentNode.open);
  const node = el(`details${selector}`, { "data-key": key }, el("summary", { onclick }, summary), body);
  node.open = unfolded.get(key) ?? openAtFirst;
  return node;
}

function list(selector, items) {
  return items.length > 0 && el(selector, items.map((item) => el("li", item)));
}

function factList(facts) {
  const known = facts.filter((fact) => fact && (fact[1] || fact[1] === 0));
  return el("dl.facts", known.map(([name, value]) => [el("dt", name), el("dd", value)]));
}

function chip(text, tone = "plain") {
  return el(`span.chip.${tone}`, text);
}

function markIcon(mark, attributes = {}) {
  return el(`i.mark.${mark.shape}.${mark.tone}`, attributes);
}
