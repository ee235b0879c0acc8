// What is being looked at. It lives in the address, so a reload or a link brings the same view back.
import { sidesOf } from "./sources.js";

export const PAIR = "two words"; // the ranking that is no score

export const headsOf = (data) =>
  data.layers.flatMap((layer, index) =>
    layer.sides ? layer.heads.map((head) => `${index}.${head}`) : [],
  );

// `zoom` is [first query, first key, tokens along a side], or null for the whole pattern.
export function checkedState(data, wanted) {
  const areCounts = (list, length) =>
    list?.length === length && list.every((x) => Number.isInteger(x) && x >= 0);
  const token = (x) => (areCounts(x, 2) && x[1] < data.sides[x[0]]?.labels.length ? x : null);
  const scores = Object.keys(data.scores);
  const firstRank = scores.includes("induction") ? "induction" : scores[0];
  const heads = headsOf(data);
  const value = (head) => data.scores[firstRank].values[head] ?? -1;
  const highest = heads.reduce((best, head) => (value(head) > value(best) ? head : best), heads[0]);
  const head = heads.includes(wanted.head) ? wanted.head : highest;
  return {
    head,
    word: token(wanted.word) ?? firstWord(data, head ? sidesOf(data, head)[0] : 0),
    marked: token(wanted.marked),
    direction: wanted.direction === "to" ? "to" : "from",
    rank: [...scores, PAIR].includes(wanted.rank) ? wanted.rank : firstRank,
    zoom: areCounts(wanted.zoom, 3) && wanted.zoom[2] > 0 ? wanted.zoom : null,
    tab: ["pattern", "predictions"].includes(wanted.tab) ? wanted.tab : "heads",
  };
}

// An image's first token, or the last that was typed.
function firstWord(data, side) {
  const { image, labels, added } = data.sides[side];
  return [
    side,
    image
      ? 0
      : Math.max(
          0,
          labels.findLastIndex((_, place) => !added.includes(place)),
        ),
  ];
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
  };
}

export function storeState(state) {
  if (location.protocol === "about:") return; // in a notebook's frame, which has no address
  const pairs = Object.entries(state).filter(([, value]) => value);
  const given = new URLSearchParams(pairs.map(([name, value]) => [name, [value].flat().join("-")]));
  history.replaceState(null, "", `#${given}`);
}
