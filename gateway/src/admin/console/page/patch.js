// Updates elements in place. An element that stays keeps its focus, its scroll position and any
// selected text, which it would lose if it were replaced.

/**
 * Makes the children of `shown` equal to those of `wanted`, and takes new nodes from `wanted`. So
 * the code that built `wanted` must not rely on its elements being the ones on the page.
 * @param {Element} shown @param {Element} wanted
 */
export function patch(shown, wanted) {
  /** @type {Map<string, ChildNode[]>} */
  const unused = new Map();
  for (const node of shown.childNodes) {
    const alike = unused.get(identity(node));
    if (alike) alike.push(node);
    else unused.set(identity(node), [node]);
  }
  const children = [...wanted.childNodes].map((node) => {
    const kept = unused.get(identity(node))?.shift();
    if (kept) update(kept, node);
    return kept ?? node;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  let next = shown.firstChild;
  for (const node of children) {
    if (node === next) next = node.nextSibling;
    else shown.insertBefore(node, next);
  }
}

/** What tells an element from others of its kind, if anything does. @param {Element} element */
export const keyOf = (element) =>
  element.getAttribute("data-row") ??
  element.getAttribute("data-key") ??
  element.getAttribute("href");

/** @param {Node} node */
function identity(node) {
  if (!(node instanceof Element)) return node.nodeName;
  return `${node.nodeName} ${keyOf(node) ?? node.classList[0]}`;
}

/** @param {Node} shown @param {Node} wanted */
function update(shown, wanted) {
  if (isStyled(shown) && isStyled(wanted)) {
    copyAttributes(shown, wanted);
    [shown.onclick, shown.onchange] = [wanted.onclick, wanted.onchange];
    if (shown instanceof HTMLInputElement) shown.checked = wanted.hasAttribute("checked");
    patch(shown, wanted);
  } else if (shown.nodeValue !== wanted.nodeValue) {
    shown.nodeValue = wanted.nodeValue;
  }
}

/** @param {Node} node */
const isStyled = (node) => node instanceof HTMLElement || node instanceof SVGElement;

/** @param {HTMLElement | SVGElement} shown @param {HTMLElement | SVGElement} wanted */
function copyAttributes(shown, wanted) {
  for (const name of shown.getAttributeNames()) {
    // It is the operator who opens a `<details>`.
    if (!wanted.hasAttribute(name) && name !== "open") shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) === value) continue;
    // The Content Security Policy forbids setting `style` as an attribute.
    if (name === "style") shown.style.cssText = value;
    else shown.setAttribute(name, value);
  }
}
