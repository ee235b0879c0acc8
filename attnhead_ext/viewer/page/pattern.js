// One head's pattern, which zooms from the whole input down to single cells.
import { ARROWS, byId, clamp, colourOf, quoted, weightText } from "elements";

const [MOST_CELLS, FEWEST_TOKENS] = [160, 4]; // along a side
const [LABEL_HEIGHT, LABEL_WIDTH] = [12, 64]; // in CSS pixels

export class PatternPanel {
  // `leastAt(query)` bounds the weights of that row that are not known.
  constructor(change, leastAt) {
    Object.assign(this, { change, leastAt });
    const canvas = byId("cells");
    byId("closer").onclick = () => this.zoomBy(0.5);
    byId("further").onclick = () => this.zoomBy(2);
    byId("whole").onclick = () => change({ zoom: null });
    canvas.onwheel = (event) => {
      event.preventDefault();
      if (Math.abs(event.deltaX) > Math.abs(event.deltaY))
        this.moveBy([0, Math.sign(event.deltaX) * Math.ceil(Math.abs(event.deltaX) / this.scale)]);
      else if (event.deltaY) this.zoomBy(event.deltaY > 0 ? 1.25 : 0.8, this.pairAt(event));
    };
    canvas.onkeydown = (event) => {
      const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
      if (event.ctrlKey || event.metaKey || !(factor || event.key in ARROWS)) return;
      event.preventDefault();
      if (factor) this.zoomBy(factor);
      else this.moveBy(ARROWS[event.key].map((step) => step * Math.ceil(this.view.size / 4)));
    };
    canvas.onpointerdown = (event) => {
      this.drag = { from: [event.offsetY, event.offsetX], view: this.view, hasMoved: false };
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => (this.drag ? this.onDrag(event) : this.point(event));
    canvas.onpointercancel = () => {
      this.drag = null;
    };
    canvas.onpointerup = (event) => {
      const pair = this.drag?.hasMoved ? null : this.pairAt(event);
      this.drag = null;
      if (pair)
        change({ word: [this.view.sideNumbers[0], this.wordOf(pair[0])], direction: "from" });
      this.point(event);
    };
    new ResizeObserver(() => this.shown && this.draw()).observe(canvas);
  }

  // The spans of queries and keys that this zoom covers, and how many of them share a cell.
  setView(data, sideNumbers, zoom) {
    const sides = sideNumbers.map((number) => data.sides[number]);
    const whole = Math.max(...sides.map((side) => side.labels.length));
    const size = Math.min(zoom?.[2] ?? whole, whole);
    const spans = sides.map(({ labels }, axis) => {
      const first = clamp(zoom?.[axis] ?? 0, 0, labels.length - size);
      return [first, Math.min(first + size, labels.length)];
    });
    this.view = { sideNumbers, sides, whole, size, spans, pool: Math.ceil(size / MOST_CELLS) };
    return this.view;
  }

  // Around the pointer, or else towards the chosen word and its strongest partner.
  zoomBy(factor, pointed) {
    const { whole, size, spans } = this.view;
    const next = clamp(Math[factor < 1 ? "floor" : "ceil"](size * factor), FEWEST_TOKENS, whole);
    const corner = spans.map(([first, end], axis) => {
      if (pointed) return pointed[axis] - ((pointed[axis] - first) * next) / size;
      const own = this.pair?.[axis];
      return (own >= first && own < end ? own + 0.5 : (first + end) / 2) - next / 2;
    });
    this.change({
      zoom: next >= whole ? null : [...corner.map((x) => Math.max(0, Math.round(x))), next],
    });
  }

  moveBy(steps, { spans, size, whole } = this.view) {
    const corner = spans.map(([first], axis) => Math.max(0, Math.round(first + steps[axis])));
    if (size < whole) this.change({ zoom: [...corner, size] });
  }

  onDrag({ offsetX, offsetY }) {
    const moved = [offsetY, offsetX].map((now, axis) => this.drag.from[axis] - now);
    this.drag.hasMoved ||= Math.hypot(...moved) > 4;
    if (this.drag.hasMoved)
      this.moveBy(
        moved.map((pixels) => pixels / this.scale),
        this.drag.view,
      );
  }

  // The one that this query chose, if the model wrote that.
  wordOf(query) {
    const { written, labels } = this.view.sides[0];
    return query >= (written ?? Infinity) ? Math.min(query + 1, labels.length - 1) : query;
  }

  // The query and the key under the pointer, or null.
  pairAt({ offsetX, offsetY }) {
    const spans = this.shown?.view.spans;
    const pair = spans?.map(
      ([first], axis) => first + Math.floor(([offsetY, offsetX][axis] - this.margin) / this.scale),
    );
    return pair?.every((place, axis) => place >= spans[axis][0] && place < spans[axis][1])
      ? pair
      : null;
  }

  point(event) {
    const pair = this.pairAt(event);
    if (!pair) return;
    const { spans, pool, sides } = this.shown.view;
    const [row, column] = pair.map((place, axis) => Math.floor((place - spans[axis][0]) / pool));
    const weight = this.shown.cells[row * Math.ceil((spans[1][1] - spans[1][0]) / pool) + column];
    const [query, key] = pair.map(
      (place, axis) => `${pool > 1 ? "around " : ""}${quoted(sides[axis], place)} (${place})`,
    );
    byId("extent").textContent =
      `From ${query} to ${key}: ${weightText(weight, pool === 1 ? this.leastAt(pair[0]) : 0)}`;
  }

  show(view, cells) {
    this.shown = { view, cells };
    const [queries, keys] = view.spans.map(([first, end]) => `${first} to ${end - 1}`);
    const pooled =
      view.pool > 1
        ? ` A cell is the weight on ${view.pool} keys, as the mean of ${view.pool} queries.`
        : "";
    byId("extent").textContent = `Queries ${queries} go down, and keys ${keys} across.${pooled}`;
    this.draw();
  }

  clear() {
    this.shown = null;
    byId("cells").width = 0;
    byId("extent").textContent = "";
  }

  draw() {
    const [canvas, { view, cells }] = [byId("cells"), this.shown];
    const width = canvas.clientWidth;
    if (!width) return;
    canvas.width = canvas.height = Math.round(width * devicePixelRatio);
    const pen = canvas.getContext("2d");
    pen.scale(canvas.width / width, canvas.width / width);
    const hasLabels = view.size * LABEL_HEIGHT <= width - LABEL_WIDTH;
    this.margin = hasLabels ? LABEL_WIDTH : 1;
    this.scale = (width - this.margin - 1) / (Math.ceil(view.size / view.pool) * view.pool);
    const [down, across] = view.spans.map(([first, end]) => Math.ceil((end - first) / view.pool));
    const pixels = new ImageData(across, down);
    for (const [at, weight] of cells.entries())
      pixels.data.set([...colourOf(Math.sqrt(weight)), 255], 4 * at);
    const small = new OffscreenCanvas(across, down);
    small.getContext("2d").putImageData(pixels, 0, 0);
    const box = [
      this.margin,
      this.margin,
      ...[across, down].map((count) => count * view.pool * this.scale),
    ];
    Object.assign(pen, { imageSmoothingEnabled: false, strokeStyle: "#aab3bf" });
    pen.drawImage(small, ...box);
    pen.strokeRect(...box);
    this.drawChosen(pen, box);
    if (hasLabels) this.drawLabels(pen);
  }

  drawChosen(pen, box) {
    const axis = this.looks ? 0 : 1;
    const [[first, end], place] = [this.shown.view.spans[axis], this.pair?.[axis]];
    if (!(place >= first && place < end)) return;
    const line = [...box];
    [line[1 - axis], line[3 - axis]] = [this.margin + (place - first) * this.scale, this.scale];
    pen.strokeStyle = "#d9480f";
    pen.strokeRect(...line);
  }

  drawLabels(pen) {
    const { spans, sides } = this.shown.view;
    Object.assign(pen, {
      font: `${LABEL_HEIGHT}px system-ui, sans-serif`,
      fillStyle: "#1c2430",
      textBaseline: "middle",
    });
    for (const [axis, [first, end]] of spans.entries()) {
      if (axis) pen.rotate(-Math.PI / 2);
      pen.textAlign = axis ? "left" : "right";
      for (let place = first; place < end; place++) {
        const label = quoted(sides[axis], place)
          .replace(/^part of .*/, "“·”")
          .slice(1, -1)
          .replace("patch ", "");
        const middle = this.margin + (place - first + 0.5) * this.scale;
        pen.fillText(
          label.slice(0, 11),
          (axis ? -1 : 1) * (this.margin - 4),
          middle,
          this.margin - 6,
        );
      }
    }
  }
}
