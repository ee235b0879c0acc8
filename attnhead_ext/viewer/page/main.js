// Joins the panels to the state, and asks the source for what each one shows.
import { add, byId, quoted, reveal } from "elements";
import { HeadMap } from "map";
import { PatternPanel } from "pattern";
import { sharesIn } from "picture";
import { showPredictions } from "predictions";
import { FileSource, ServerSource, sidesOf } from "sources";
import {
  checkedState,
  focusOf,
  isWritten,
  PAIR,
  PICTURE,
  pairOf,
  queryOf,
  ranksOf,
  storedState,
  storeState,
} from "state";
import { TextPanel } from "text";

const first = JSON.parse(byId("data").textContent);
const source = first.largest ? new FileSource(first) : new ServerSource(first);
const patternPanel = new PatternPanel(change, (query) => source.least(state.head, query));
const textLoader = newLoader(() => textPanel.clear());
const mapLoader = newLoader(() => headMap.rank({}));
const patternLoader = newLoader(() => patternPanel.clear());
let [state, textPanel, headMap, shownData] = [storedState(), null, null, null];
let [loading, readings, draft] = [0, Promise.resolve(), null];

function setStatus(text) {
  byId("status").textContent = text;
}

// Each panel has one question under way. Of those that come meanwhile, only the last is asked.
// If it fails, the panel is cleared, or it would show old numbers under new labels.
function newLoader(clear) {
  let [asked, waiting, isBusy] = [null, null, false];
  return async (question, load) => {
    const key = JSON.stringify([source.data.number, question]);
    if (key === asked) return;
    [asked, waiting] = [key, load];
    if (isBusy) return;
    isBusy = true;
    document.body.ariaBusy = ++loading > 0;
    while (waiting) {
      const next = waiting;
      waiting = null;
      const { data } = source;
      await next(() => !waiting && data === source.data).catch((error) => {
        if (waiting || data !== shownData) return;
        asked = null;
        clear();
        if (source.data !== shownData) showReading();
        setStatus(`Not shown: ${error.message}.`);
      });
    }
    isBusy = false;
    document.body.ariaBusy = --loading > 0;
  };
}

function change(wanted) {
  const { data } = source;
  const rank = wanted.marked ? { rank: PAIR } : wanted.region ? { rank: PICTURE } : {};
  state = checkedState(data, { ...state, ...rank, ...wanted });
  storeState(state);
  document.body.dataset.tab = state.tab;
  for (const tab of document.querySelectorAll("nav button"))
    tab.ariaPressed = tab.dataset.tab === state.tab;
  if (!state.head) return setStatus("This model has no heads left.");
  const [focus, sides] = [focusOf(data, state), sidesOf(data, state.head)];
  const kind =
    data.sides.length > 1 ? ` (${data.layers[Number.parseInt(state.head, 10)].kind})` : "";
  byId("head").textContent = `Head ${state.head}${kind}`;
  byId("switch").textContent = data.off.includes(state.head) ? "Switch on" : "Switch off";
  Object.assign(byId("direction"), {
    value: focus.looks ? "from" : "to",
    disabled: sides[0] !== sides[1] || state.scope !== "head",
  });
  Object.assign(byId("scope"), { value: state.scope, disabled: !focus.looks });
  byId("rank").value = state.rank;
  textPanel.select(focus.word, state.marked, state.region);
  headMap.select(state.head);
  showWeights(state.head, focus);
  showRanking(state.rank);
  const view = patternPanel.setView(data, sides, state.zoom);
  const { head } = state;
  patternLoader([head, view.spans], async (isWanted) => {
    const cells = await source.cells(head, ...view.spans, view.pool);
    if (isWanted() || patternPanel.drag) patternPanel.show(view, cells);
  });
}

function showWeights(head, focus) {
  const { scope } = state;
  const [, place] = focus.looks ? queryOf(source.data, focus.word) : focus.word;
  const queries = source.data.sides[sidesOf(source.data, head)[0]].labels.length;
  textLoader([head, focus, scope], async (isWanted) => {
    const found = focus.looks
      ? await source.row(head, place, scope)
      : {
          weights: await source.cells(head, [0, queries], [place, place + 1], 1),
          rest: 0,
          least: 0,
        };
    if (!isWanted()) return;
    textPanel.show(focus, found, source.isLive);
    patternPanel.looks = focus.looks;
    patternPanel.pair = focus.looks ? [place, textPanel.strongest] : [textPanel.strongest, place];
    if (patternPanel.shown) patternPanel.draw();
  });
}

// For a ranking that is no score: what it means, and the arguments of `weighed` if it has them.
function rankingBy(rank) {
  const { data } = source;
  const named = (word) => `${quoted(data.sides[word[0]], word[1])} (${word[1]})`;
  const meaning = (query, what) =>
    isWritten(data, query)
      ? `How much each head looked at ${what} as ${named(query)} was chosen.`
      : `How much ${named(query)} looks at ${what}, in each head.`;
  if (rank === PICTURE) {
    const hint = state.region ? "Click it to take all again." : "Drag on it to choose a region.";
    const text = meaning(state.word, state.region ? "that region of the picture" : "the picture");
    return [
      `${text} ${hint}`,
      [queryOf(data, state.word), 0, sharesIn(data.sides[0], state.region)],
    ];
  }
  if (state.marked === null) return ["Mark one word, and then choose another.", null];
  const [query, key] = pairOf(data, state);
  return [meaning(query, named(key)), [queryOf(data, query), key[0], [[key[1], 1]]]];
}

function showRanking(rank) {
  const score = source.data.scores[rank];
  const [meaning, question] = score ? [score.meaning, null] : rankingBy(rank);
  byId("meaning").textContent = meaning;
  mapLoader([rank, question], async (isWanted) => {
    const { values, unknown } = question
      ? await source.weighed(...question)
      : { values: score?.values ?? {} };
    if (isWanted()) headMap.rank(values, unknown);
  });
}

// The address may name what this page has not.
function follow(wanted) {
  change(wanted);
  if (wanted.head && wanted.head !== state.head)
    setStatus(
      `The address names head ${wanted.head.slice(0, 20)}, which is not here. This is ${state.head}.`,
    );
}

function showReading() {
  const { data } = source;
  shownData = data;
  document.title = byId("title").textContent = `The heads of ${data.title}`;
  byId("recipe").textContent = data.recipe;
  byId("rank").replaceChildren();
  for (const name of ranksOf(data))
    add(byId("rank"), "option", name.replace("_", " ")).value = name;
  byId("switch").hidden = !source.isLive;
  byId("edit").hidden = !source.isLive || data.sides[0].grid[0] > 0;
  [textPanel, headMap] = [new TextPanel(data, change), new HeadMap(data, change)];
  showPredictions(data, source.isLive);
  setStatus("");
  follow(state);
}

// Runs the model again, once any earlier run has ended. `request` gives the texts and the heads to
// switch off, from the data as it is by then. It returns why not, or else nothing.
function readAgain(request) {
  document.body.ariaBusy = ++loading > 0;
  readings = readings.then(async () => {
    const [texts, off] = request(source.data);
    setStatus("The model is running…");
    try {
      await source.read(texts, off);
      state = {
        ...state,
        tab: "predictions",
        ...(texts ? { word: null, marked: null, zoom: null } : {}),
      };
      showReading();
      return "";
    } catch (error) {
      if (source.data !== shownData) showReading();
      setStatus(texts ? "" : `Not changed: ${error.message}.`);
      return `Not read: ${error.message}.`;
    } finally {
      document.body.ariaBusy = --loading > 0;
    }
  });
  return readings;
}

byId("scope").onchange = ({ target }) => change({ scope: target.value });
byId("direction").onchange = ({ target }) => change({ direction: target.value });
byId("rank").onchange = ({ target }) => change({ rank: target.value });
byId("mark").onclick = () => change({ marked: textPanel.word });
byId("restore").onclick = () => readAgain(() => [null, []]);
byId("switch").onclick = () => {
  const { head } = state;
  readAgain(({ off }) => [
    null,
    off.includes(head) ? off.filter((own) => own !== head) : [...off, head],
  ]);
};
byId("edit").onclick = () => {
  byId("refusal").textContent = "";
  byId("drafts").replaceChildren();
  for (const [number, side] of source.data.sides.entries()) {
    const name = ["The text", "The decoder's text. Leave it empty for what the model writes."][
      number
    ];
    add(add(byId("drafts"), "label", name), "textarea").value = side.text;
  }
  byId("editor").showModal();
};
byId("read").onclick = async () => {
  if (draft) return;
  byId("refusal").textContent = "The model is running…";
  const texts = [...document.querySelectorAll("textarea")].map((area) => area.value);
  const own = { before: source.data.sides.map((side) => side.text), state };
  draft = own;
  const refusal = await readAgain(({ off }) => [texts, off]);
  draft = null;
  byId("refusal").textContent = refusal;
  if (refusal) return;
  if (byId("editor").open) return byId("editor").close();
  // It was cancelled. A run cannot be stopped, so the text from before is read again.
  await readAgain(({ off }) => [own.before, off]);
  change(own.state);
};
for (const tab of document.querySelectorAll("nav button"))
  tab.onclick = () => change({ tab: tab.dataset.tab });
addEventListener("hashchange", () => follow(storedState()));
// The panels' sizes settle only as their contents arrive.
const resizing = new ResizeObserver(() => {
  for (const chosen of document.querySelectorAll('[aria-selected="true"]')) reveal(chosen);
});
for (const id of ["texts", "map"]) resizing.observe(byId(id));
showReading();
