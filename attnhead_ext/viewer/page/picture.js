// A picture that lies in the text: a heat map of its tokens' weights, and a region to drag.
import { add, clamp, heatOf } from "elements";

const [CELLS, THOUSANDTHS] = [256, 1000]; // along a side

// The picture's tokens as [place, share of its box that lies in the region].
export function sharesIn(side, region) {
  const edges = region?.map((edge) => edge / THOUSANDTHS) ?? [0, 0, 1, 1];
  const shareAlong = (box, axis) => {
    const [first, end] = [
      Math.max(box[axis], edges[axis]),
      Math.min(box[axis + 2], edges[axis + 2]),
    ];
    return first > end
      ? 0
      : box[axis + 2] > box[axis]
        ? (end - first) / (box[axis + 2] - box[axis])
        : 1;
  };
  return Object.entries(side.boxes)
    .map(([place, box]) => [Number(place), shareAlong(box, 0) * shareAlong(box, 1)])
    .filter(([, share]) => share > 0);
}

export class PicturePanel {
  constructor(parent, side, change) {
    this.side = side;
    const frame = add(add(parent, "div", "", "stage"), "div", "", "picture");
    Object.assign(add(frame, "img"), { src: side.image, alt: "The picture", draggable: false });
    this.canvas = Object.assign(add(frame, "canvas"), { id: "heat", width: CELLS, height: CELLS });
    this.outline = add(frame, "div", "", "region");
    const pointOf = (event) => {
      const { left, top, width, height } = this.canvas.getBoundingClientRect();
      const shares = [(event.clientX - left) / width, (event.clientY - top) / height];
      return shares.map((share) => Math.round(THOUSANDTHS * clamp(share, 0, 1)));
    };
    const regionTo = (event) => {
      const end = pointOf(event);
      const region = [Math.min, Math.max].flatMap((pick) =>
        [0, 1].map((axis) => pick(this.start[axis], end[axis])),
      );
      return region[2] - region[0] + region[3] - region[1] > 20 ? region : null; // or it is a click
    };
    frame.onpointerdown = (event) => {
      this.start = pointOf(event);
      frame.setPointerCapture(event.pointerId);
    };
    frame.onpointermove = (event) => this.start && this.select(regionTo(event));
    frame.onpointerup = (event) => {
      if (this.start) change({ region: regionTo(event) });
      this.start = null;
    };
  }

  select(region) {
    this.outline.hidden = !region;
    const [left, top, right, bottom] = region?.map((edge) => (100 * edge) / THOUSANDTHS) ?? [];
    this.outline.style.inset = region ? `${top}% ${100 - right}% ${100 - bottom}% ${left}%` : "";
  }

  // Each token's weight is spread over its box, since tiles and a whole view may overlap.
  show(weights) {
    const density = new Float32Array(CELLS * CELLS);
    for (const [place, box] of weights ? Object.entries(this.side.boxes) : []) {
      const [left, top] = box.map((edge) => Math.min(Math.round(edge * CELLS), CELLS - 1));
      const [right, bottom] = [left, top].map((first, axis) =>
        Math.max(Math.round(box[axis + 2] * CELLS), first + 1),
      );
      const own = weights[place] / ((right - left) * (bottom - top));
      for (let y = top; y < bottom; y++)
        for (let x = left; x < right; x++) density[y * CELLS + x] += own;
    }
    const largest = density.reduce((a, b) => Math.max(a, b));
    const pixels = new ImageData(CELLS, CELLS);
    for (const [at, own] of largest > 0 ? density.entries() : [])
      pixels.data.set(heatOf(Math.sqrt(own / largest)), 4 * at);
    this.canvas.getContext("2d").putImageData(pixels, 0, 0);
  }
}
