// Making elements, and the colours of weights. Users' text only ever becomes textContent.

export const byId = (id) => document.getElementById(id);

export function add(parent, tag, text = "", className = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  if (className) element.className = className;
  return element;
}

export const clamp = (value, least, most) => Math.max(least, Math.min(value, most));

// From white at 0 to dark blue at 1.
export const colourOf = (share) => [255 - 243 * share, 255 - 185 * share, 255 - 95 * share];

export function shade(element, share) {
  element.style.background = share > 0.01 ? `rgb(${colourOf(share).join(" ")})` : "";
  element.style.color = share > 0.62 ? "#fff" : "";
}

// For pictures, which may be of any brightness: from a thin blue veil to solid yellow.
export const heatOf = (share) => [
  40 + 215 * Math.min(2 * share, 1),
  40 + 200 * share ** 2,
  150 * (1 - share),
  70 + 130 * share,
];

// A token with no label and no name goes on with the character of the one before.
export const isPart = (side, place) =>
  place > 0 && side.labels[place] === "" && !(place in side.names);

// A token in a sentence.
export function quoted(side, place) {
  if (isPart(side, place)) return `part of ${quoted(side, place - 1).replace("part of ", "")}`;
  if (place in side.boxes) return "“picture”";
  const [label, name] = [side.labels[place], side.names[place]];
  const text = (label.trim() || label.replaceAll("\n", "↵")).slice(0, 30);
  // The marks keep a word that runs right to left from taking the numbers around it along.
  const own = /[\u0590-\u08ff]/.test(text) ? `\u2068${text}\u2069` : text;
  return name ? `“${name}”${label.trim() && ` for “${own}”`}` : `“${own}”`;
}

// A file rounds its weights, and leaves out those below `least`.
export const weightText = (weight, least, digits = 3) =>
  weight === 0 && least > 0
    ? `under ${(Math.ceil(least * 1000) / 1000).toFixed(3)}`
    : weight.toFixed(digits);

// Makes one element the list's chosen one, and brings it into sight.
export function choose(list, option) {
  const before = list.querySelector('[aria-selected="true"]');
  if (before === option) return;
  before?.removeAttribute("aria-selected");
  list.removeAttribute("aria-activedescendant");
  if (!option) return;
  option.setAttribute("aria-selected", "true");
  list.setAttribute("aria-activedescendant", option.id);
  reveal(option);
}

// scrollIntoView would also move a notebook around the page.
export function reveal(option) {
  for (let box = option.parentElement; box && box !== document.body; box = box.parentElement) {
    const [inner, outer] = [option, box].map((element) => element.getBoundingClientRect());
    box.scrollTop += clamp(0, inner.bottom - outer.bottom + 8, inner.top - outer.top - 8);
    box.scrollLeft += clamp(0, inner.right - outer.right, inner.left - outer.left);
  }
}

export const ARROWS = {
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
};
