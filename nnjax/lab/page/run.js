// One run of a lesson, as it stood at a step.

import { lineChart } from "./chart.js";
import { bytes, h, refresh, short, whole } from "./dom.js";
import { Heading } from "./heading.js";
import { panel, samples } from "./panels.js";
import { eventsOf } from "./store.js";

export const describe = ({ backend, seed, settings }) =>
  [backend, ...Object.entries({ ...settings, seed }).map((pair) => pair.join("\u00a0"))].join(", ");

export class RunView {
  constructor(run, act) {
    this.run = run;
    this.heading = new Heading(run, act);
    const part = (name) => (this[name] = h("section", { class: `part ${name}` }));
    const halves = h("div", { class: "halves" }, ["loss", "boundary", "claims", "output"].map(part));
    this.element = h("article", { class: "card run", "aria-label": `Run ${run.number}` },
      this.heading.elements, part("view"), halves, part("figures"));
  }

  /** `shown` are all the runs on show, whose curves get the same scales. */
  render(step, shown) {
    const { run } = this, of = (kind) => eventsOf(run, kind);
    const snapshots = of("snapshot"), past = snapshots.filter((each) => each.step <= step);
    const now = past.at(-1), latest = now === snapshots.at(-1);
    const look = [document.documentElement.dataset.theme, this.element.clientWidth];
    this.heading.render(of("start")[0]?.question ?? run.name,
      `Run ${run.number}: ${run.name} on ${describe(run)}`);

    refresh(this.view, [now?.step, run.status, look], () => now
      ? [h("div", { class: "panels" }, now.panels.map(panel)), now.text != null && samples(past)]
      : run.status === "running" && h("p", { class: "hint" }, "Working. JAX compiles each program first."));

    const alike = shown.filter(({ name }) => name === run.name).flatMap((x) => eventsOf(x, "snapshot"));
    const width = parseFloat(getComputedStyle(this.loss.parentNode).gridTemplateColumns);
    refresh(this.loss, [now?.step, alike.length, look], () =>
      now && [h("h3", {}, "Training loss"), curves(snapshots, now, alike, width)]);

    const finished = of("telemetry"), over = finished.some(({ scope }) => scope === now?.telemetry?.scope);
    const accounts = !now?.telemetry || (latest && over) ? finished
      : [{ ...now.telemetry, scope: `${now.telemetry.scope}, up to step ${whole(now.step)}` }];
    refresh(this.boundary, accounts, () => accounts.map(account));

    const claims = [...new Map(of("claim").map((each) => [each.statement + each.holds, each])).values()];
    refresh(this.claims, claims.length, () =>
      claims.length > 0 && [h("h3", {}, "The lesson's claims"), claims.map(claim)]);
    refresh(this.output, of("text").length, () => of("text").length > 0 &&
      [h("h3", {}, "What it printed"), h("pre", { tabindex: 0 }, of("text").map(({ text }) => text).join("\n"))]);
    refresh(this.figures, of("figure").length, () => of("figure").length > 0 &&
      [h("h3", {}, "The notebook's figures"), of("figure").map(({ title, png }) =>
        h("img", { src: `data:image/png;base64,${png}`, alt: title }))]);
  }
}

function curves(snapshots, now, alike, width) {
  const points = (list, name) => list.map(({ step, losses }) => [step, losses[name]]);
  const names = Object.keys(now.losses);
  const series = names.map((name) => ({
    name: `${name} ${now.losses[name] == null ? "is not finite" : short(now.losses[name])}`,
    points: points(snapshots, name),
  }));
  const within = names.flatMap((name) => points(alike, name));
  return lineChart(series, { width, height: 190, within, cursor: now.step, label: "Loss by step" });
}

const claim = ({ holds, statement }) =>
  h("p", { class: "claim" },
    h("b", { class: holds ? "good" : "bad" }, holds ? "Holds" : "Does not hold"), statement);

function account({ scope, totals, readbacks }) {
  const tile = (name, count, detail) =>
    h("div", { class: "well" }, h("dt", {}, name), h("dd", {}, whole(count), h("small", {}, detail)));
  const read = ({ file, line, code, count, bytes: size }) =>
    h("li", { class: "readback" },
      h("span", { class: "hint" }, `${whole(count)} read back (${bytes(size)}) by ${file}:${line}`),
      h("code", {}, code));
  return [
    h("h3", {}, scope),
    h("dl", { class: "counters" },
      tile("uploads", totals.uploads, bytes(totals.upload_bytes)),
      tile("readbacks", totals.readbacks, bytes(totals.readback_bytes)),
      tile("kernels", totals.kernels, `in ${whole(totals.executions)} call${totals.executions === 1 ? "" : "s"}`),
      tile("syncs", totals.syncs, `${whole(totals.compiles)} compiled`)),
    h("ul", { class: "part" }, readbacks.map(read)),
  ];
}
