// Joins the panels to the state, and asks the source for what each one shows.
import { add, byId, quoted } from "./elements.js";
import { HeadMap } from "./map.js";
import { PatternPanel } from "./pattern.js";
import { showPredictions } from "./predictions.js";
import { FileSource, ServerSource, sidesOf } from "./sources.js";
import { checkedState, focusOf, PAIR, storedState, storeState } from "./state.js";
import { TextPanel } from "./text.js";

const first = JSON.parse(byId("data").textContent);
const source = first.largest ? new FileSource(first) : new ServerSource(first);
const patternPanel = new PatternPanel(change);
const [textLoader, mapLoader, patternLoader] = [0, 1, 2].map(newLoader);
let [state, textPanel, headMap] = [storedState(), null, null];
let loading = 0;

function setStatus(text) {
  byId("status").textContent = text;
}

// Each panel has one question under way. Of those that come meanwhile, only the last is asked.
function newLoader() {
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
      await next(() => !waiting).catch((error) => {
        if (waiting) return;
        asked = null;
        setStatus(`Not shown: ${error.message}.`);
      });
    }
    isBusy = false;
    document.body.ariaBusy = --loading > 0;
  };
}

function change(wanted) {
  const { data } = source;
  state = checkedState(data, { ...state, ...(wanted.marked ? { rank: PAIR } : {}), ...wanted });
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
    disabled: sides[0] !== sides[1],
  });
  byId("rank").value = state.rank;
  textPanel.select(focus.word, state.marked);
  headMap.select(state.head);
  showWeights(state.head, focus);
  showRanking(state.rank);
  const view = patternPanel.setView(data, sides, state.zoom);
  const { head } = state;
  patternLoader([head, view.spans], async () =>
    patternPanel.show(view, await source.cells(head, ...view.spans, view.pool)),
  );
}

function showWeights(head, focus) {
  const [place, queries] = [
    focus.word[1],
    source.data.sides[sidesOf(source.data, head)[0]].labels.length,
  ];
  textLoader([head, focus], async (isWanted) => {
    const { weights, rest } = focus.looks
      ? await source.row(head, place)
      : { weights: await source.cells(head, [0, queries], [place, place + 1], 1), rest: null };
    if (!isWanted()) return;
    textPanel.show(focus, weights, rest, source.isLive);
    patternPanel.looks = focus.looks;
    patternPanel.pair = focus.looks ? [place, textPanel.strongest] : [textPanel.strongest, place];
    if (patternPanel.shown) patternPanel.draw();
  });
}

function showRanking(rank) {
  const { scores, sides } = source.data;
  const pair = state.direction === "from" ? [state.word, state.marked] : [state.marked, state.word];
  const isPair = rank === PAIR && state.marked !== null;
  const [query, key] = isPair
    ? pair.map(([side, place]) => `${quoted(sides[side], place)} (${place})`)
    : [];
  const ofPair = isPair
    ? `How much ${query} looks at ${key}, in each head.`
    : "Mark one word, and then choose another.";
  byId("meaning").textContent = scores[rank]?.meaning ?? ofPair;
  mapLoader([rank, isPair && pair], async (isWanted) => {
    const values = isPair ? await source.between(...pair) : (scores[rank]?.values ?? {});
    if (isWanted()) headMap.rank(values);
  });
}

function showReading() {
  const { data } = source;
  document.title = byId("title").textContent = `The heads of ${data.title}`;
  byId("recipe").textContent = data.recipe;
  byId("rank").replaceChildren();
  for (const name of [...Object.keys(data.scores), PAIR])
    add(byId("rank"), "option", name.replace("_", " ")).value = name;
  byId("switch").hidden = !source.isLive;
  byId("edit").hidden = !source.isLive || data.sides[0].image !== null;
  [textPanel, headMap] = [new TextPanel(data, change), new HeadMap(data, change)];
  showPredictions(data, source.isLive);
  setStatus("");
  change({});
}

// Runs the model again. It returns why not, or else nothing.
async function readAgain(texts, off) {
  if (byId("read").ariaDisabled === "true") return "The model is still running.";
  byId("read").ariaDisabled = true;
  document.body.ariaBusy = ++loading > 0;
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
    setStatus(texts ? "" : `Not changed: ${error.message}.`);
    return `Not read: ${error.message}.`;
  } finally {
    byId("read").ariaDisabled = false;
    document.body.ariaBusy = --loading > 0;
  }
}

byId("direction").onchange = ({ target }) => change({ direction: target.value });
byId("rank").onchange = ({ target }) => change({ rank: target.value });
byId("mark").onclick = () => change({ marked: textPanel.word });
byId("restore").onclick = () => readAgain(null, []);
byId("switch").onclick = () => {
  const others = source.data.off.filter((head) => head !== state.head);
  readAgain(null, others.length < source.data.off.length ? others : [...others, state.head]);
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
  byId("refusal").textContent = "The model is running…";
  const texts = [...document.querySelectorAll("textarea")].map((draft) => draft.value);
  byId("refusal").textContent = await readAgain(texts, source.data.off);
  if (!byId("refusal").textContent) byId("editor").close();
};
for (const tab of document.querySelectorAll("nav button"))
  tab.onclick = () => change({ tab: tab.dataset.tab });
addEventListener("hashchange", () => change(storedState()));
showReading();
