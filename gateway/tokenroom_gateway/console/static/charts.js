// Draws charts that stretch to fit. Their labels are HTML, so that text keeps its shape.

import { el, svg } from "./dom.js";
import { compact, sum } from "./format.js";

const [WIDTH, HEIGHT] = [600, 100];
const COLOURS = 6;

export const colour = (index) => `series-${index % COLOURS}`;

function canvas(label, ...shapes) {
  const box = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" };
  return svg("svg", { ...box, class: "chart", role: "img", "aria-label": label }, shapes);
}

/** A round number above this one, whose half is whole too. */
function ceiling(number) {
  const power = 10 ** Math.floor(Math.log10(Math.max(number, 10)));
  return power * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((step) => step * power >= number);
}

function points(values, top) {
  const step = WIDTH / (values.length - 1);
  return values.map((value, n) => `${(n * step).toFixed(1)},${(HEIGHT * (1 - value / top)).toFixed(1)}`);
}

function band(lower, upper, top, tint) {
  const edge = points(upper, top);
  return svg(
    "g",
    { class: tint },
    svg("polygon", { points: [...edge, ...points(lower, top).reverse()].join(" ") }),
    svg("polyline", { points: edge.join(" ") }),
  );
}

function withAxes(top, chart, times) {
  const scale = el("div.scale", [top, top / 2, 0].map((value) => el("span", compact(value))));
  return el("div.plot", scale, chart, el("div.times", times.map((time) => el("span", time))));
}

export const totals = (layers) => layers[0].values.map((_, n) => sum(layers.map(({ values }) => values[n])));

export function sparkline(label, values, tint) {
  return canvas(label, band(values.map(() => 0), values, Math.max(...values, 10) * 1.1, tint));
}

/** Layers are {values, tint}, all of one length. */
export function stackedAreas(label, layers, times) {
  const top = ceiling(Math.max(...totals(layers)));
  const bands = layers.map(({ values, tint }, index) => {
    const upper = totals(layers.slice(0, index + 1));
    return band(upper.map((value, n) => value - values[n]), upper, top, tint);
  });
  return withAxes(top, canvas(label, bands.reverse()), times);
}

/** Bars are {value, title}. */
export function barChart(label, bars, times) {
  const top = ceiling(Math.max(...bars.map(({ value }) => value)));
  const step = WIDTH / bars.length;
  const shapes = bars.map(({ value, title }, n) => {
    const height = value && Math.max((HEIGHT * value) / top, 1);
    const place = { x: (n + 0.15) * step, width: step * 0.7, y: HEIGHT - height, height };
    return svg("rect", place, svg("title", {}, title));
  });
  return withAxes(top, canvas(label, shapes), times);
}
