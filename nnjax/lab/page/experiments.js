// The first view: the list of runs, one or two of them on show, and the scrubber that they share.

import { $, fill, h, refresh, whole } from "./dom.js";
import * as order from "./order.js";
import { RunView, describe } from "./run.js";
import { ask, eventsOf, place, remember, runs } from "./store.js";

export const { offer } = order;
let act, playing;
let views = [], steps = [];
let chosen = Infinity; // the step on show; Infinity follows the run

export function setUp(given) {
  act = given;
  $("order").onsubmit = (event) => {
    event.preventDefault();
    act(async () => show({ run: (await ask("runs", JSON.stringify(order.read()))).id }));
  };
  $("scrub").oninput = () => {
    pause();
    seek($("scrub").valueAsNumber);
  };
  $("play").onclick = () => {
    if (playing) return pause();
    if (chosen === Infinity) seek(0);
    $("play").textContent = "Pause";
    playing = setInterval(() => seek($("scrub").valueAsNumber + 1), 160);
  };
}

export function render() {
  const shown = ["run", "beside"].map((name) => runs.get(place.get(name))).filter(Boolean);
  const listed = [...runs.values()].filter((run) => run.kind === "lesson").reverse();
  refresh($("runs"), [listed.map((run) => run.id + run.status), shown.map((run) => run.id)], () =>
    listed.length ? listed.map(entry) : h("li", { class: "hint" }, "None yet."));

  if (views.map((view) => view.run.id).join() !== shown.map((run) => run.id).join()) {
    views = shown.map((run) => new RunView(run, act));
    fill($("columns"), views.map((view) => view.element));
  }
  const all = shown.flatMap((run) => eventsOf(run, "snapshot").map(({ step }) => step));
  steps = [...new Set(all)].sort((a, b) => a - b);
  const index = Math.max(steps.findLastIndex((step) => step <= chosen), 0);
  $("welcome").hidden = shown.length > 0;
  $("timeline").hidden = !steps.length;
  if (steps.length) {
    Object.assign($("scrub"), { max: steps.length - 1, value: index });
    $("step").textContent = `step ${whole(steps[index])} of ${whole(steps.at(-1))}`;
    $("scrub").setAttribute("aria-valuetext", $("step").textContent);
  }
  for (const view of views) view.render(chosen, shown);
}

function entry(run) {
  const first = run.id === place.get("run"), beside = run.id === place.get("beside");
  const open = { id: `show-${run.id}`, "aria-current": `${first}` };
  const compare = { id: `compare-${run.id}`, class: "quiet", "aria-pressed": `${beside}` };
  open.onclick = () => act(() => show({ run: run.id, ...(beside && { beside: null }) }));
  compare.onclick = () => act(() => show({ beside: beside ? null : run.id }));
  return h("li", {},
    h("button", open, `${run.number}. ${run.name}`,
      h("span", { class: "hint" }, `${run.status} · ${describe(run)}`)),
    !first && h("button", { ...compare, "aria-label": `Compare run ${run.number}` }, "Compare"));
}

function show(changes) {
  pause();
  chosen = Infinity;
  remember(changes);
}

function seek(index) {
  chosen = index < steps.length - 1 ? steps[index] : Infinity;
  if (chosen === Infinity) pause();
  render();
}

function pause() {
  playing = clearInterval(playing);
  $("play").textContent = "Play";
}
