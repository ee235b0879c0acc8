// The whole text, or the image, shaded by the chosen word's row or column of the pattern.
import {
  ARROWS,
  add,
  byId,
  choose,
  clamp,
  heatOf,
  isPart,
  quoted,
  reveal,
  shade,
  weightText,
} from "elements";
import { PicturePanel } from "picture";
import { hasPicture, isWritten } from "state";

const LISTED = 4;

export class TextPanel {
  constructor(data, change) {
    Object.assign(this, { data, change });
    byId("texts").replaceChildren();
    const [first, last] = [data.sides[0], data.sides.at(-1)];
    const [token, more] = first.grid[0] ? ["patch", "Yellower"] : ["word", "Darker"];
    byId("pointed").textContent =
      `Click a ${token}, or use the arrow keys. ${more} means more weight.`;
    if (hasPicture(first)) this.picture = new PicturePanel(byId("texts"), first, change);
    this.sides = data.sides.map((side, number) => this.addSide(side, number));
    if (last.written !== null) {
      const cut = last.is_cut
        ? ` It was cut off after ${last.labels.length - last.written} tokens.`
        : "";
      add(byId("texts"), "p", `The model wrote the underlined words.${cut}`, "hint").id = "written";
    }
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
    });
    const patches = document.createElement("div");
    const spans = side.labels.map((label, place) => {
      const isAdded = side.added.includes(place);
      const span = add(side.grid[0] && !isAdded ? patches : box, "span", label);
      const kinds = {
        added: isAdded,
        break: /^\s*\n\s*$/.test(label),
        named: place in side.names,
        written: isWritten(this.data, [number, place]),
      };
      span.classList.add(...Object.keys(kinds).filter((kind) => kinds[kind]));
      return Object.assign(span, {
        id: `token-${number}-${place}`,
        role: "option",
        hidden: place in side.boxes,
      });
    });
    if (side.grid[0]) {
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
        `${quoted(side, place)}, token ${place}: ${weightText(Number(target.dataset.weight), this.least)}`;
    };
    box.onkeydown = (event) => this.onKey(event, number);
    return { box, spans };
  }

  onKey(event, number) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const { spans } = this.sides[number];
    const place = this.word[0] === number ? this.word[1] : 0;
    const [down, across] = ARROWS[event.key] ?? [0, 0];
    let next =
      { Home: 0, End: spans.length - 1 }[event.key] ??
      (down ? nearestOnLine(spans, place, down) : place + across);
    while (spans[next]?.hidden) next += across || 1;
    if (event.key.toLowerCase() === "m") this.change({ marked: [number, place] });
    else if (event.key in ARROWS || next !== place)
      this.change({ word: [number, clamp(next, 0, spans.length - 1)] });
    else return;
    event.preventDefault();
  }

  select(word, marked, region) {
    this.word = word;
    this.picture?.select(region);
    byId("texts").querySelector(".marked")?.classList.remove("marked");
    if (marked) this.sides[marked[0]].spans[marked[1]].classList.add("marked");
    for (const [number, { box, spans }] of this.sides.entries()) {
      choose(box, word[0] === number ? spans[word[1]] : null);
    }
  }

  clear() {
    byId("reading").textContent = "";
    this.paint(null, []);
  }

  // `rest` is what the weights that a file leaves out add up to, and each is under `least`.
  show(focus, { weights, rest, least }, isWhole) {
    this.least = least;
    this.paint(focus.shadedSide, weights);
    this.describe(focus, weights);
    const reading = byId("reading");
    if (rest >= 0.005)
      reading.append(` The weights that this file leaves out add up to ${rest.toFixed(2)}.`);
    if (!isWhole && !focus.looks) reading.append(" This file has only each row's largest weights.");
  }

  paint(shadedSide, weights) {
    this.picture?.show(shadedSide === 0 ? weights : null);
    for (const [number, { spans }] of this.sides.entries()) {
      const side = this.data.sides[number];
      // An image's weights are all small, so its patches are coloured against the largest of them.
      const largest = weights.slice(side.added.length).reduce((a, b) => Math.max(a, b), 1e-9);
      for (const [place, span] of spans.entries()) {
        const weight = number === shadedSide ? weights[place] : undefined;
        let shown = weight ?? 0; // with that of the tokens that share its last character
        for (let part = place + 1; weight !== undefined && isPart(side, part); part++)
          shown += weights[part];
        if (side.grid[0] && !side.added.includes(place)) {
          const [red, green, blue, opacity] = heatOf(Math.sqrt(shown / largest));
          span.style.background = `rgb(${red} ${green} ${blue} / ${opacity / 255})`;
        } else if (span.shade !== shown.toFixed(3)) {
          span.shade = shown.toFixed(3);
          shade(span, Math.sqrt(Math.min(shown, 1)));
        }
        if (weight === undefined) delete span.dataset.weight;
        else if (span.dataset.weight !== weight.toFixed(3)) span.dataset.weight = weight.toFixed(3);
      }
    }
  }

  // The strongest partners, as buttons that scroll to them.
  describe({ word, looks, shadedSide }, weights) {
    const places = [...weights.keys()].filter((place) => weights[place] >= 0.0005);
    places.sort((a, b) => weights[b] - weights[a]);
    this.strongest = places[0];
    const { boxes } = this.data.sides[shadedSide];
    const listed = places
      .filter((place) => !(place in boxes))
      .slice(0, LISTED)
      .filter((place) => weights[place] > weights[places[0]] / 100);
    const reading = byId("reading");
    const isChosen = looks && isWritten(this.data, word);
    const verb = isChosen ? "was chosen while looking at" : looks ? "looks at" : "is looked at by";
    reading.textContent = `${quoted(this.data.sides[word[0]], word[1])} (${word[1]}) ${verb}`;
    if (this.picture) {
      const sum = Object.keys(boxes).reduce((total, place) => total + weights[place], 0);
      reading.append(` the picture\u00a0${sum.toFixed(2)}${listed.length ? "," : "."}`);
    } else if (!listed.length) reading.append(" nothing.");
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
    if (spans[at].hidden) continue;
    const box = boxOf(at);
    if (Math.abs(box.top - start.top) < start.height / 2) continue;
    if (line !== null && Math.abs(box.top - line) > start.height / 2) break;
    const isNearer = Math.abs(box.left - start.left) < Math.abs(boxOf(best).left - start.left);
    if (line === null || isNearer) best = at;
    line ??= box.top;
  }
  return best;
}
