// Shows the bridge's recent requests, its queue and its state, and the boxes' notices.

import { el, empty, prose, table } from "./dom.js";
import { ago, counted, duration, NONE, spaced, whole } from "./format.js";

const SHOWN_NOTICES = 20;
const NOTICE_CLASSES = new Map([["recovered", "good"], ["swap", "accent"], ["will_not_fit", "bad"]]);
const COLUMNS = [
  ["When", "muted tight"],
  ["Model"],
  ["Outcome", "tight"],
  ["Attempts"],
  ["Queued", "number"],
  ["First token", "number"],
  ["Total", "number"],
  ["Tokens", "number"],
];

function unknown({ fault }) {
  return el("p.quiet", fault ? "Unknown while no bridge answers." : "The bridge is too old to say. Upgrade tokenroom there.");
}

function attempts(tries) {
  const lines = tries.map(({ node, gpu, outcome, ms }, index) => {
    const failure = index < tries.length - 1 && el("span.failure", ` (${spaced(outcome)} after ${duration(ms)})`);
    return el("li", node, el("span.muted", ` · ${gpu}`), failure);
  });
  return tries.length ? el("ol", lines) : NONE;
}

function requestRow(request) {
  const { outcome, promptTokens, completionTokens } = request;
  const mood = outcome === "ok" ? "good" : outcome === "cancelled" ? "plain" : "bad";
  const written = { embed: "vectors", rerank: "scores" }[request.kind] ?? whole(completionTokens);
  const cells = [
    el("span", { title: `Request ${request.requestId}` }, ago(request.ageMs)),
    [request.model || NONE, request.member && el("p.muted", `for ${request.member}`)],
    el(`span.pill.${mood}`, spaced(outcome)),
    attempts(request.tries),
    ...[request.queueMs, request.firstTokenMs, request.elapsedMs].map(duration),
    outcome === "ok" ? `${whole(promptTokens)} → ${written}` : NONE,
  ];
  return { key: request.requestId, cells };
}

export function requests(state) {
  if (!state.overview) return unknown(state);
  const { recent } = state.overview;
  if (!recent.length) return empty("No requests yet", "Try the chat on the home page, or point a program at this gateway.");
  return table("Recent requests", COLUMNS, recent.map(requestRow));
}

function pairs(entries) {
  return el("dl.pairs", entries.map(([name, value]) => el("div", el("dt", name), el("dd", value))));
}

export function queue(state) {
  if (!state.overview) return unknown(state);
  const waiting = Object.entries(state.overview.waiting).filter(([, count]) => count);
  if (!waiting.length) return el("p.quiet", "Nothing is waiting.");
  return pairs(waiting.map(([model, count]) => [model, el("span.pill.warn", `${whole(count)} waiting`)]));
}

export function bridge(state) {
  if (!state.overview) return unknown(state);
  const { bridge: address, term, policy, standbys } = state.overview;
  return pairs([
    ["Active", el("code", { title: `Term ${term}` }, address)],
    ["Policy", policy],
    ["Standing by", standbys ? counted(standbys, "bridge") : "None"],
  ]);
}

export function notices({ boxes }) {
  const all = boxes.flatMap(({ node, notices }) => notices.map((notice) => ({ node, ...notice })));
  if (!all.length) return el("p.quiet", "Nothing to report.");
  const items = all.sort((a, b) => b.time - a.time).slice(0, SHOWN_NOTICES).map((notice) =>
    el(
      "li.notice",
      el(`span.pill.${NOTICE_CLASSES.get(notice.kind) ?? "warn"}`, spaced(notice.kind)),
      el("span.grow", `${notice.model} on ${notice.node}`),
      el("span.muted", ago(Date.now() - notice.time)),
      el("p.muted", prose(notice.message)),
    ),
  );
  return el("ul.rows.scroll", { tabindex: 0, "aria-label": "Notices" }, items);
}
