// The map of all heads, and the same as a list from the highest down.
import { ARROWS, add, byId, choose, shade, weightText } from "elements";

const digitsFor = (largest) => (largest < 0.1 ? 4 : 2);

export class HeadMap {
  cells = new Map();

  constructor(data, change) {
    const map = byId("map");
    const columns = Math.max(...data.layers.map((layer) => layer.built));
    const hasKinds = new Set(data.layers.map((layer) => layer.kind).filter(Boolean)).size > 1;
    map.replaceChildren();
    map.style.gridTemplateColumns = `max-content repeat(${columns}, minmax(18px, 24px))`;
    add(map, "div", "layer", "layer");
    for (let head = 0; head < columns; head++) add(map, "div", head);
    for (const [index, layer] of data.layers.entries()) {
      add(map, "div", hasKinds && layer.kind ? `${layer.kind} ${index}` : index, "layer");
      for (let head = 0; head < columns; head++) {
        const [name, cell] = [`${index}.${head}`, add(map, "div")];
        if (layer.sides && layer.heads.includes(head)) {
          Object.assign(cell, {
            id: `head-${name}`,
            role: "option",
            onclick: () => change({ head: name }),
          });
          cell.textContent = data.off.includes(name) ? "×" : "";
          this.cells.set(name, cell);
        } else if (head < layer.built) {
          cell.className = "gone";
          cell.title = `${name} ${layer.heads.includes(head) ? "does not attend over this input" : "was pruned"}`;
        }
      }
    }
    map.onkeydown = (event) => {
      if (!(event.key in ARROWS)) return;
      event.preventDefault();
      const [[down, across], [layer, head]] = [ARROWS[event.key], this.head.split(".").map(Number)];
      for (let step = 1; step < Math.max(columns, data.layers.length); step++) {
        const name = `${layer + step * down}.${head + step * across}`;
        if (this.cells.has(name)) return change({ head: name });
      }
    };
    byId("ranking").onchange = ({ target }) => change({ head: target.value });
    this.hasOff = data.off.length > 0;
  }

  select(head) {
    this.head = head;
    byId("ranking").value = head;
    choose(byId("map"), this.cells.get(head));
  }

  // A head that has no value, or NaN, gets a question mark and the last place. `unknown` has how
  // much a file may have left out of each.
  rank(values, unknown = {}) {
    const value = (name) => values[name] ?? -1;
    const names = [...this.cells.keys()].sort(
      (a, b) => value(b) - value(a) || (unknown[b] ?? 0) - (unknown[a] ?? 0),
    );
    const largest = Math.max(value(names[0]), 1e-9);
    byId("ranking").replaceChildren();
    for (const [place, name] of names.entries()) {
      const cell = this.cells.get(name);
      const isPartial = value(name) > 0 && unknown[name] > 0;
      const number =
        value(name) < 0 ? "no value" : weightText(value(name), unknown[name], digitsFor(largest));
      const shown = isPartial ? `at least ${number}` : number;
      shade(cell, Math.max(value(name), 0) / largest);
      cell.title = cell.ariaLabel = `${name}: ${shown}`;
      if (cell.textContent !== "×") cell.textContent = value(name) < 0 ? "?" : "";
      add(byId("ranking"), "option", `No. ${place + 1}: head ${name}, ${shown}`).value = name;
    }
    byId("ranking").value = this.head;
    this.showLegend(largest, value(names.at(-1)) < 0);
  }

  showLegend(largest, lacksValues) {
    const legend = byId("legend");
    legend.replaceChildren();
    for (const share of [0, 0.5, 1]) {
      shade(add(legend, "span", "", "swatch"), share);
      legend.append((share * largest).toFixed(digitsFor(largest)));
    }
    if (byId("map").querySelector(".gone")) {
      add(legend, "span", "", "swatch gone");
      legend.append("pruned or not shown");
    }
    legend.append(this.hasOff ? " · × off" : "", lacksValues ? " · ? no value" : "");
  }
}
