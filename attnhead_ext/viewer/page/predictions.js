// What the model predicts, beside what it does with every head on.
import { add, byId } from "elements";

const HINT = " A masked one needs its mask token in the text.";

export function showPredictions({ predictions, off, sides }, isLive) {
  const table = byId("answers");
  const percent = (chance) => `${(100 * chance).toFixed(1)}%`;
  table.replaceChildren();
  byId("predicted").textContent = predictions?.what ?? "Predictions";
  if (predictions && off.length) {
    const row = add(table, "tr");
    for (const heading of ["Answer", "now", "all heads on"]) add(row, "th", heading, "hint");
  }
  for (const [label, now, usual] of predictions?.rows ?? []) {
    const row = add(table, "tr");
    add(row, "td", `“${label.replaceAll("\n", "↵")}”`);
    for (const chance of off.length ? [now, usual] : [now]) add(row, "td", percent(chance));
  }
  const notes = [
    predictions ? "" : `This model makes none for this input.${sides[0].image ? "" : HINT}`,
    off.length ? `Switched off: ${off.join(", ")}.` : "",
    isLive ? "" : "To change the text or switch heads off, run attnhead view.",
  ];
  byId("switched").textContent = notes.join(" ");
  byId("restore").hidden = !off.length;
}
