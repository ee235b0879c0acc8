// What is being looked at. It lives in the address, so a reload or a link brings the same view back.
import { sidesOf } from "sources";

// The rankings that are no scores.
export const [PAIR, PICTURE] = ["two words", "the picture"];

export const hasPicture = (side) => Object.keys(side.boxes).length > 0;
export const ranksOf = (data) => [
  ...Object.keys(data.scores),
  PAIR,
  ...(hasPicture(data.sides[0]) ? [PICTURE] : []),
];

// A token that the model wrote was chosen by the query before it.
export const isWritten = (data, [side, place]) => place >= (data.sides[side].written ?? Infinity);
export const queryOf = (data, word) => [word[0], word[1] - isWritten(data, word)];

export const headsOf = (data) =>
  data.layers.flatMap((layer, index) =>
    layer.sides ? layer.heads.map((head) => `${index}.${head}`) : [],
  );

// `zoom` is [first query, first key, tokens along a side], or null for the whole pattern.
// `region` is [left, top, right, bottom] in thousandths of the picture, or null for all of it.
export function checkedState(data, wanted) {
  const areCounts = (list, length) =>
    list?.length === length && list.every((x) => Number.isInteger(x) && x >= 0);
  const token = (x) => (areCounts(x, 2) && x[1] < data.sides[x[0]]?.labels.length ? x : null);
  const scores = Object.keys(data.scores);
  const firstRank = scores.includes("induction") ? "induction" : scores[0];
  const heads = headsOf(data);
  const scope = ["layer", "all"].includes(wanted.scope) ? wanted.scope : "head";
  const isRegion =
    areCounts(wanted.region, 4) &&
    [0, 1].every((axis) => wanted.region[axis] < wanted.region[axis + 2]);
  const value = (head) => data.scores[firstRank].values[head] ?? -1;
  const highest = heads.reduce((best, head) => (value(head) > value(best) ? head : best), heads[0]);
  const head = heads.includes(wanted.head) ? wanted.head : highest;
  return {
    head,
    word: token(wanted.word) ?? firstWord(data, head ? sidesOf(data, head)[0] : 0),
    marked: token(wanted.marked),
    direction: wanted.direction === "to" && scope === "head" ? "to" : "from",
    rank: ranksOf(data).includes(wanted.rank)
      ? wanted.rank
      : hasPicture(data.sides[0])
        ? PICTURE
        : firstRank,
    zoom: areCounts(wanted.zoom, 3) && wanted.zoom[2] > 0 ? wanted.zoom : null,
    tab: ["pattern", "predictions"].includes(wanted.tab) ? wanted.tab : "heads",
    scope,
    region: isRegion ? wanted.region : null,
  };
}

// An image's first token, or the last that shows some text of its own.
function firstWord(data, side) {
  const { grid, labels, added } = data.sides[side];
  const last = labels.findLastIndex((label, place) => label.trim() && !added.includes(place));
  return [side, grid[0] ? 0 : Math.max(0, last)];
}

// The query and the key between two words, in the order in which some head has such a pair.
export function pairOf(data, { word, marked, direction }) {
  const exists = ([query, key]) =>
    data.layers.some(
      ({ sides, kind }) =>
        `${sides}` === `${query[0]},${key[0]}` &&
        (kind !== "decoder" || key[1] <= queryOf(data, query)[1]),
    );
  const pair = direction === "from" ? [word, marked] : [marked, word];
  return exists(pair) || !exists(pair.toReversed()) ? pair : pair.toReversed();
}

// The word and the direction as this head can show them. Between two texts, the word's own decides.
export function focusOf(data, { head, word, direction }) {
  const [queries, keys] = sidesOf(data, head);
  const own = word[0] === queries || word[0] === keys ? word : firstWord(data, queries);
  const looks = queries === keys ? direction === "from" : own[0] === queries;
  return { word: own, looks, shadedSide: looks ? keys : queries };
}

export function storedState() {
  const given = new URLSearchParams(location.hash.slice(1));
  const numbers = (name) => given.get(name)?.split("-").map(Number);
  return {
    ...Object.fromEntries(given),
    word: numbers("word"),
    marked: numbers("marked"),
    zoom: numbers("zoom"),
    region: numbers("region"),
  };
}

// Browsers drop changes of the address past 100 in 30 seconds, as a long drag would make.
const [BURST, MILLISECONDS_PER_STORE] = [40, 600];
let [allowance, lastStored, timer] = [BURST, 0, null];

export function storeState(state) {
  if (location.protocol === "about:") return; // in a notebook's frame, which has no address
  const pairs = Object.entries(state).filter(([, value]) => value);
  const given = new URLSearchParams(pairs.map(([name, value]) => [name, [value].flat().join("-")]));
  const store = () => history.replaceState(null, "", `#${given}`);
  allowance = Math.min(allowance + (Date.now() - lastStored) / MILLISECONDS_PER_STORE, BURST);
  lastStored = Date.now();
  clearTimeout(timer);
  if (allowance >= 1) {
    allowance -= 1;
    store();
  } else timer = setTimeout(store, 100);
}
