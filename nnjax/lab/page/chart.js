// A line chart in SVG, with a logarithmic vertical axis.

import { colour, h, short, svg, whole } from "./dom.js";

const MARGIN = { left: 52, right: 16, top: 10, bottom: 22 };

/**
 * Each of `series` has a `name`, `points` as [x, y], and optionally a `colour` and `dashed`.
 * `within` are more points that the axes must hold. `sizes` makes x logarithmic, with these ticks.
 */
export function lineChart(series, { width, height, label, within = [], cursor, sizes, format = short }) {
  const usable = (points) => points.filter(([, y]) => y > 0);
  const all = usable([...within, ...series.flatMap(({ points }) => points)]);
  if (!all.length) return [];
  const [xs, ys] = [0, 1].map((axis) => all.map((point) => point[axis]));
  const [least, most, last] = [Math.min(...ys) / 1.1, Math.max(...ys) * 1.1, Math.max(...xs)];
  const right = width - MARGIN.right, bottom = height - MARGIN.bottom;
  const x = sizes
    ? scale(Math.log, Math.min(...xs) / 1.1, last * 1.1, MARGIN.left, right)
    : scale(Number, 0, last, MARGIN.left, right);
  const y = scale(Math.log, least, most, bottom, MARGIN.top);

  const lines = series.map((each, n) => {
    const stroke = each.colour ?? colour(n), points = usable(each.points);
    const dots = points.filter(([at]) => sizes || at === cursor);
    return [
      svg("polyline", {
        points: points.map(([a, b]) => `${x(a)},${y(b)}`).join(" "),
        style: { stroke, strokeDasharray: each.dashed ? "6 4" : "none" },
      }),
      dots.map(([a, b]) => svg("circle", { cx: x(a), cy: y(b), r: 3.5, style: { fill: stroke } },
        svg("title", {}, `${each.name}: ${format(b)}`))),
    ];
  });
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label },
    logTicks(least, most).map((at) => [
      svg("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(at), y2: y(at) }),
      svg("text", { x: MARGIN.left - 6, y: y(at) + 4, "text-anchor": "end" }, format(at)),
    ]),
    (sizes ?? evenTicks(0, last)).filter(Number.isInteger).map((at) =>
      svg("text", { x: x(at), y: height - 5, "text-anchor": "middle" }, whole(at))),
    cursor && svg("line", { class: "cursor", x1: x(cursor), x2: x(cursor), y1: MARGIN.top, y2: bottom }),
    lines);
  const legend = series.map((each, n) => {
    const style = { borderColor: each.colour ?? colour(n), borderTopStyle: each.dashed ? "dashed" : "solid" };
    return h("li", {}, h("i", { style }), each.name);
  });
  return [picture, h("ul", { class: "legend" }, legend)];
}

const scale = (warp, low, high, from, to) => (value) =>
  from + ((to - from) * (warp(value) - warp(low))) / (warp(high) - warp(low));

function evenTicks(low, high) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 5));
  const gap = [1, 2, 5, 10].map((n) => n * power).find((each) => (high - low) / each <= 6);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, n) => (first + n) * gap);
}

function logTicks(low, high) {
  if (high / low < 6) return evenTicks(low, high);
  const ticks = [], leads = high / low > 300 ? [1] : high / low > 30 ? [1, 3] : [1, 2, 5];
  for (let power = Math.floor(Math.log10(low)); 10 ** power <= high; power++) {
    ticks.push(...leads.map((lead) => lead * 10 ** power));
  }
  return ticks.filter((tick) => low <= tick && tick <= high);
}
