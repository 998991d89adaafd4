// Painting a snapshot. Every number in it was computed by the lesson.

import { h, whole } from "./dom.js";

const painters = { boundary, images, matrix };
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);

export const panel = (data) =>
  h("figure", {}, data.title && h("figcaption", {}, data.title), painters[data.kind](data));

/** The latest text under a few earlier ones, which are further apart as learning slows. */
export function samples(snapshots) {
  const kept = snapshots.filter((_, n) => [0, 1, 3, 8, 20, 50, snapshots.length - 1].includes(n));
  return h("div", {}, kept.map(({ step, text }, n) =>
    h("div", { class: "sample" },
      h("span", { class: "hint" }, `step ${whole(step)}`),
      h("pre", {}, n < kept.length - 1 ? text.replaceAll("\n", "↵") : text))));
}

function canvas(width, height, label) {
  const element = h("canvas", { width, height, role: "img", "aria-label": label });
  return [element, element.getContext("2d")];
}

function boundary({ title, classes, leads, points, labels }) {
  const side = classes.length, size = 520;
  const colours = [...Array(10).keys()].map((n) => themed(`--c${n % 8}`));
  const [grid, cells] = canvas(side, side);
  classes.forEach((row, y) => [...row].forEach((winner, x) => {
    cells.fillStyle = colours[winner];
    cells.globalAlpha = 0.06 + 0.034 * leads[y][x];
    cells.fillRect(x, side - 1 - y, 1, 1);
  }));
  const [element, pen] = canvas(size, size, `The decision boundary of ${title}`);
  pen.imageSmoothingQuality = "high";
  pen.drawImage(grid, 0, 0, size, size);
  points.forEach(([x, y], n) => {
    pen.fillStyle = colours[labels[n]];
    pen.beginPath();
    pen.arc((size * (1 + x)) / 2, (size * (1 - y)) / 2, 5, 0, 2 * Math.PI);
    pen.fill();
  });
  return element;
}

function images({ rows }) {
  return h("div", { class: "images" }, Object.entries(rows).map(([name, pictures]) => {
    const height = pictures[0].length, pitch = pictures[0][0].length + 1;
    const [element, pen] = canvas(pictures.length * pitch - 1, height, `Pictures: ${name}`);
    pen.fillStyle = themed("--ink");
    pictures.forEach((picture, n) => picture.forEach((row, y) => row.forEach((ink, x) => {
      pen.globalAlpha = 0.05 + 0.95 * ink;
      pen.fillRect(n * pitch + x, y, 1, 1);
    })));
    return [h("span", { class: "hint" }, name), element];
  }));
}

/** The scale is from 0 to 1 unless a value is larger, so that snapshots can be compared. */
function matrix({ values, rows, columns }) {
  const top = Math.max(1, ...values.flat()), wordy = columns.some((name) => name.length > 3);
  const label = (scope, name) => h("th", { scope, title: name }, h("span", {}, name));
  const cell = (value) => {
    const share = Math.max(value / top, 0), text = value.toFixed(2);
    const background = `color-mix(in srgb, var(--accent) ${100 * share}%, var(--well))`;
    const color = share > 0.65 ? "var(--on-accent)" : "var(--ink)";
    return h("td", { style: { background, color }, title: text }, wordy && text);
  };
  return h("table", { class: wordy ? "matrix wordy" : "matrix" },
    h("tr", {}, h("td", { class: "corner" }), columns.map((name) => label("col", name))),
    values.map((row, n) => h("tr", {}, label("row", rows[n]), row.map(cell))));
}
