// Shows what this gateway has served, and what that would have cost elsewhere.

import { ask } from "./api.js";
import { barChart } from "./charts.js";
import { byId, el, empty, prose, show, table } from "./dom.js";
import { compact, energy, money, sum, whole } from "./format.js";

const DAY_MS = 86_400_000;
const COUNTS = [
  ["Requests", "requests"],
  ["Failed", "errors"],
  ["Tokens in", "prompt_tokens"],
  ["Cached", "cached_tokens"],
  ["Tokens out", "completion_tokens"],
];
const TITLES = { day: "Day (UTC)", model: "Model", key: "Key" };

let latest = null;

const tokensOf = (rows) => sum(rows.map((row) => row.prompt_tokens + row.completion_tokens));
const dayName = (day, year) => new Date(day).toLocaleDateString("en", { year, month: "short", day: "numeric", timeZone: "UTC" });
const warning = (text) => text && el("p.quiet", { "data-key": "warning" }, el("span.failure", prose(text)));

function daily({ from, days, rows }) {
  const byDay = Map.groupBy(rows, (row) => row.day);
  const bars = Array.from({ length: days }, (_, n) => {
    const day = new Date(Date.parse(from) + n * DAY_MS).toISOString().slice(0, 10);
    const value = tokensOf(byDay.get(day) ?? []);
    return { value, title: `${dayName(day)}: ${whole(value)} tokens` };
  });
  const total = el("p", el("strong", compact(tokensOf(rows))), ` tokens in ${days} days`);
  return el("div.daily", total, barChart("Tokens by day", bars, [dayName(from), "today"]));
}

function grouped(rows, by) {
  const groups = [...Map.groupBy(rows, (row) => row[by])];
  groups.sort(([a, ofA], [b, ofB]) => (by === "day" ? b.localeCompare(a) : tokensOf(ofB) - tokensOf(ofA)));
  const columns = [[TITLES[by]], ...COUNTS.map(([title]) => [title, "number"])];
  const lines = groups.map(([name, own]) => ({
    key: name,
    cells: [name, ...COUNTS.map(([, count]) => compact(sum(own.map((row) => row[count]))))],
  }));
  return table(`Usage by ${by}`, columns, lines);
}

function showUsage() {
  if (!latest) return;
  const by = byId("usage-by").querySelector(":checked").value;
  const nothing = empty("Nothing served yet", "Requests through this gateway are counted by day, model and key.");
  show(byId("usage"), warning(latest.warning), latest.rows.length ? [daily(latest), grouped(latest.rows, by)] : nothing);
}

function energyView({ kwh, from, boxes, note, warning: fault }) {
  const rows = boxes.map((box) => ({ key: box.node, cells: [box.node, energy(box.kwh)] }));
  const total = from && el("div.saved", el("strong", `≈ ${energy(kwh)}`), el("p.muted", `used by the GPUs since ${dayName(from, "numeric")}, estimated`));
  return el("div.energy", { "data-key": "energy" }, warning(fault), total, rows.length > 1 && table("Energy by box", [["Box"], ["Energy", "number"]], rows), el("p.quiet", note));
}

function savingsView({ cost, currency, from, models, price, note, price_unit: unit, energy: used }) {
  const priced = (amount) => money(amount, currency);
  const rows = (models.length ? models : [{ model: "Any model", price, cost: 0 }]).map((row) => ({
    key: row.model,
    cells: [
      [row.model, el("p.muted", `${priced(row.price.input)} in, ${priced(row.price.output)} out`, row.price.assumed && " · assumed")],
      priced(row.cost),
    ],
  }));
  return [
    el("div.saved", el("strong", priced(cost)), el("p.muted", `for the tokens served since ${dayName(from, "numeric")}`)),
    table("Prices", [[`Price ${unit}`], ["Cost", "number"]], rows),
    note && el("p.quiet", note),
    used && energyView(used),
  ];
}

export async function refreshUsage() {
  try {
    const [usage, savings] = await Promise.all([ask("/v1/usage"), ask("/v1/savings")]);
    latest = usage;
    showUsage();
    show(byId("savings"), savingsView(savings));
  } catch (error) {
    latest = null;
    for (const id of ["usage", "savings"]) show(byId(id), el("p.quiet", prose(error.message)));
  }
}

byId("usage-by").addEventListener("change", showUsage);
