// The whole text, or the image, shaded by the chosen word's row or column of the pattern.
import { ARROWS, add, byId, choose, clamp, quoted, reveal, shade } from "./elements.js";

const LISTED = 4;

export class TextPanel {
  constructor(data, change) {
    Object.assign(this, { data, change });
    byId("texts").replaceChildren();
    const [token, more] = data.sides[0].image ? ["patch", "Brighter"] : ["word", "Darker"];
    byId("pointed").textContent =
      `Click a ${token}, or use the arrow keys. ${more} means more weight.`;
    this.sides = data.sides.map((side, number) => this.addSide(side, number));
  }

  addSide(side, number) {
    const name =
      this.data.sides.length > 1 ? ["The encoder's text", "The decoder's text"][number] : "";
    if (name) add(byId("texts"), "p", name, "hint");
    const box = add(byId("texts"), "div", "", "text");
    Object.assign(box, {
      tabIndex: 0,
      role: "listbox",
      ariaLabel: name || "The input",
      dir: "auto",
    });
    const patches = document.createElement("div");
    const spans = side.labels.map((label, place) => {
      const isAdded = side.added.includes(place);
      const kind = label === "" ? "blank" : /^\s*\n\s*$/.test(label) ? "break" : "";
      const span = add(
        side.image && !isAdded ? patches : box,
        "span",
        label,
        isAdded ? "added" : kind,
      );
      return Object.assign(span, { id: `token-${number}-${place}`, role: "option" });
    });
    if (side.image) {
      const [rows, columns] = side.grid;
      box.appendChild(patches).className = "patches";
      patches.style.gridTemplate = `repeat(${rows}, 1fr) / repeat(${columns}, 1fr)`;
      patches.style.aspectRatio = columns / rows;
      patches.style.backgroundImage = `url(${side.image})`;
    }
    box.onclick = ({ target, shiftKey }) => {
      const place = spans.indexOf(target);
      if (place >= 0) this.change({ [shiftKey ? "marked" : "word"]: [number, place] });
    };
    box.onpointerover = ({ target }) => {
      if (target.dataset.weight === undefined) return;
      const place = spans.indexOf(target);
      byId("pointed").textContent =
        `${quoted(side, place)}, token ${place}: ${target.dataset.weight}`;
    };
    box.onkeydown = (event) => this.onKey(event, number);
    return { box, spans };
  }

  onKey(event, number) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const { spans } = this.sides[number];
    const place = this.word[0] === number ? this.word[1] : 0;
    const [down, across] = ARROWS[event.key] ?? [0, 0];
    const next =
      { Home: 0, End: spans.length - 1 }[event.key] ??
      (down ? nearestOnLine(spans, place, down) : place + across);
    if (event.key.toLowerCase() === "m") this.change({ marked: [number, place] });
    else if (event.key in ARROWS || next !== place)
      this.change({ word: [number, clamp(next, 0, spans.length - 1)] });
    else return;
    event.preventDefault();
  }

  select(word, marked) {
    this.word = word;
    byId("texts").querySelector(".marked")?.classList.remove("marked");
    if (marked) this.sides[marked[0]].spans[marked[1]].classList.add("marked");
    for (const [number, { box, spans }] of this.sides.entries()) {
      choose(box, word[0] === number ? spans[word[1]] : null);
    }
  }

  // `rest` is what the weights that a file leaves out add up to.
  show({ word, looks, shadedSide }, weights, rest, isWhole) {
    const side = this.data.sides[shadedSide];
    const largest = weights
      .slice(side.image ? side.added.length : 0)
      .reduce((a, b) => Math.max(a, b), 1e-9);
    for (const [number, { spans }] of this.sides.entries()) {
      for (const [place, span] of spans.entries()) {
        const weight = number === shadedSide ? weights[place] : undefined;
        // An image's weights are all small, so its patches are dimmed against the largest of them.
        if (side.image && !side.added.includes(place)) {
          span.style.background = `rgb(0 0 0 / ${0.85 * (1 - Math.sqrt(weight / largest))})`;
        } else if (span.dataset.weight !== weight?.toFixed(3)) {
          shade(span, Math.sqrt(weight ?? 0));
        }
        if (weight === undefined) delete span.dataset.weight;
        else if (span.dataset.weight !== weight.toFixed(3)) span.dataset.weight = weight.toFixed(3);
      }
    }
    this.describe({ word, looks, shadedSide }, weights);
    const reading = byId("reading");
    if (rest >= 0.005)
      reading.append(` The weights that this file leaves out add up to ${rest.toFixed(2)}.`);
    if (!isWhole && !looks) reading.append(" This file has only each row's largest weights.");
  }

  // The strongest partners, as buttons that scroll to them.
  describe({ word, looks, shadedSide }, weights) {
    const places = [...weights.keys()].filter((place) => weights[place] >= 0.0005);
    places.sort((a, b) => weights[b] - weights[a]);
    this.strongest = places[0];
    const listed = places
      .slice(0, LISTED)
      .filter((place) => weights[place] > weights[places[0]] / 100);
    const reading = byId("reading");
    const verb = `${looks ? "looks at" : "is looked at by"}${listed.length ? "" : " nothing."}`;
    reading.textContent = `${quoted(this.data.sides[word[0]], word[1])} (${word[1]}) ${verb}`;
    for (const place of listed) {
      const weight = weights[place].toFixed(weights[place] < 0.01 ? 3 : 2);
      reading.append(" ");
      const link = add(
        reading,
        "button",
        `${quoted(this.data.sides[shadedSide], place)} (${place})`,
        "link",
      );
      link.onclick = () => reveal(this.sides[shadedSide].spans[place]);
      reading.append(`\u00a0${weight}${place === listed.at(-1) ? "." : ","}`);
    }
  }
}

// The token above or below, as the text is laid out now.
function nearestOnLine(spans, place, down) {
  const boxOf = (at) => spans[at].getClientRects()[0] ?? spans[at].getBoundingClientRect();
  const start = boxOf(place);
  let [best, line] = [place, null];
  for (let at = place + down; at >= 0 && at < spans.length; at += down) {
    const box = boxOf(at);
    if (Math.abs(box.top - start.top) < start.height / 2) continue;
    if (line !== null && Math.abs(box.top - line) > start.height / 2) break;
    const isNearer = Math.abs(box.left - start.left) < Math.abs(boxOf(best).left - start.left);
    if (line === null || isNearer) best = at;
    line ??= box.top;
  }
  return best;
}
