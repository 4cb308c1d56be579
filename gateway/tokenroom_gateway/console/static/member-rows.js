// Shows the members, and who uses the shared token.

import { el, empty } from "./dom.js";
import { ago, counted, dotted, lasting, listed, whole } from "./format.js";

const RIGHTS = new Map([["ask-only", ["ask only"]], ["serve", ["ask", "serve"]], ["bridge", ["ask", "serve", "bridge"]]]);
const MOODS = new Map([["online", "good"], ["invited", "accent"], ["expired", "warn"]]);
const ROLES = new Map([["boxes", "box"], ["bridges", "bridge"]]);

const roleName = (role) => ROLES.get(role) ?? "client";
const since = (moment, now) => ago((now - moment) * 1000);

export const hasJoined = ({ state }) => state === "online" || state === "offline";

export function unconfirmedWarning(count) {
  return `${whole(count)} of the joined relays did not confirm this member list. One that is away gets it on its return. Each needs this release, and the operator's public key in \`TOKENROOM_OPERATOR_KEYS\`.`;
}

function command(text) {
  return el("div.snippet", el("pre", text), el("button.small", { "data-action": "copy", "aria-label": "Copy the command" }, "Copy"));
}

function presence({ state, roles, lastSeenAt, expiresAt }, now) {
  if (state === "invited") return `The invitation is unused, and expires in ${lasting((expiresAt - now) * 1000)}.`;
  if (state === "expired") return `The invitation expired ${since(expiresAt, now)}.`;
  if (state === "online") return `Connected now as ${listed([...new Set(roles.map(roleName))]) || "client"}.`;
  return lastSeenAt ? `Last seen ${since(lastSeenAt, now)}.` : "Not seen since it joined.";
}

function usageFacts({ requests, errors, promptTokens, completionTokens }) {
  if (!requests && !errors) return "No requests yet";
  return dotted(counted(requests, "request"), errors > 0 && `${whole(errors)} failed`, `${counted(promptTokens, "token")} in`, `${whole(completionTokens)} out`);
}

function memberRow(member, now, isOperator) {
  const { id, name, rights, state } = member;
  const revoke = el("button.small", { "data-action": "revoke", "data-name": name, "data-joined": hasJoined(member), "aria-label": `Revoke ${name}` }, "Revoke");
  const title = el("div.name.grow", el("h3", name), RIGHTS.get(rights).map((right) => el("span.tag", right)));
  return el(
    "li.member",
    { "data-key": id, "aria-label": name },
    el("header", title, el(`span.pill.${MOODS.get(state) ?? "plain"}`, state), isOperator && revoke),
    el("p.muted", presence(member, now)),
    hasJoined(member) && el("p.facts", usageFacts(member.usage)),
  );
}

export function memberRows({ members }, now, isOperator) {
  if (members.length) return members.map((member) => memberRow(member, now, isOperator));
  const advice = "Invite each machine by name. It gets a token of its own, which you can revoke without touching the others.";
  return el("li.nothing", { "data-key": "empty" }, empty("Nobody has a token of their own", advice, command("tokenroom invite anna-laptop")));
}

function userRow({ role, node, host, online, lastSeenAt }, now) {
  const facts = dotted(node && roleName(role), `from ${host}`, !online && `last seen ${since(lastSeenAt, now)}`);
  return el("li", el("div.grow", el("strong", node || roleName(role)), el("p.facts", facts)), online ? el("span.pill.good", "online") : el("span.pill.plain", "offline"));
}

export function sharedTokenRows({ sharedTokenWorks, sharedTokenUsers: users }, now) {
  if (!sharedTokenWorks) return el("li.muted", "It was ended. Only the members and the hub's own roles can enter.");
  const advice = "Whoever has it can ask, serve and run a bridge, even after a revocation. To end it, run this on the hub:";
  return [
    el("li.muted", users.length ? "Beside the hub's own roles, these use it:" : "Since the relay started, only the hub's own roles have used it."),
    users.map((user) => userRow(user, now)),
    el("li.advice", { "data-key": "advice" }, el("p.muted", advice), command("tokenroom revoke --shared-token")),
  ];
}
