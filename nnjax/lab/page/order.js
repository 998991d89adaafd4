// The form that starts a lesson.

import { $, fill, h, whole } from "./dom.js";
import { place, remember } from "./store.js";

const SEED = { default: 0, low: 0, high: 2 ** 31 - 1, whole: true };

export function offer({ lessons, backends }) {
  const group = (label, live) =>
    h("optgroup", { label }, lessons.filter((lesson) => lesson.live === live).map((lesson) =>
      h("option", { value: lesson.name }, `${lesson.number}. ${lesson.name}`)));
  fill($("lesson"), group("With a live view", true), group("With figures at the end", false));
  if (lessons.some(({ name }) => name === place.get("lesson"))) $("lesson").value = place.get("lesson");

  const usable = Object.keys(backends).filter((name) => backends[name].status === "available");
  fill($("backends"), Object.entries(backends).map(([name, found]) =>
    backend(name, found, name === usable.at(-1))));

  $("lesson").onchange = () => {
    const lesson = lessons.find(({ name }) => name === $("lesson").value);
    remember({ lesson: lesson.name });
    $("question").textContent = lesson.question;
    fill($("settings"), Object.entries({ ...lesson.settings, seed: SEED }).map(setting));
  };
  $("lesson").onchange();
  $("start").disabled = false;
}

export function read() {
  const fields = [...$("settings").querySelectorAll("input")];
  const { seed, ...settings } = Object.fromEntries(fields.map((x) => [x.name, x.valueAsNumber]));
  return { lesson: $("lesson").value, backend: $("order").backend.value, seed, settings };
}

function backend(name, { status, reason, remedy }, checked) {
  const disabled = status !== "available";
  const input = h("input", { type: "radio", name: "backend", value: name, checked, disabled });
  return h("div", { title: remedy },
    h("label", {}, input, name, disabled && " (unavailable)"),
    disabled && h("span", { class: "hint" }, reason));
}

function setting([name, each]) {
  const limits = { min: each.low, max: each.high, step: each.whole ? 1 : "any" };
  const range = name !== "seed" && h("span", { class: "hint" }, `${whole(each.low)} to ${whole(each.high)}`);
  return h("label", {},
    h("span", {}, name, range),
    h("input", { type: "number", name, value: each.default, required: true, ...limits }));
}
