// Keeps the members page current, and revokes members.

import { ask } from "./api.js";
import { confirmed } from "./dialogs.js";
import { byId, el, heading, onAction, show } from "./dom.js";
import { counted } from "./format.js";
import { runInviteForm } from "./invite-form.js";
import { hasJoined, memberRows, sharedTokenRows, unconfirmedWarning } from "./member-rows.js";
import { askOnlyHeading, operatorHint, watchRoom } from "./room-page.js";
import { toast } from "./toasts.js";
import { viewer } from "./viewer.js";

let sharedTokenWorks = false;

function faultHeading({ fault, cause }) {
  if (cause === "ask_only") return askOnlyHeading("the members", fault);
  if (cause === "unsupported") return heading("plain", "This relay keeps no members", fault);
  return heading("bad", cause === "unreachable" ? "The room is out of reach" : "The members are unknown", fault);
}

function verdict(state) {
  if (!state.listing) return faultHeading(state);
  const { members, unconfirmedRelays, sharedTokenWorks } = state.listing;
  if (unconfirmedRelays) return heading("warn", "Not every relay has this list", unconfirmedWarning(unconfirmedRelays));
  const count = (wanted) => members.filter((member) => member.state === wanted).length;
  const joined = members.filter(hasJoined).length;
  const words = [
    joined > 0 && `${count("online")} online.`,
    count("invited") > 0 && `${counted(count("invited"), "invitation is", "invitations are")} open.`,
    sharedTokenWorks ? "The shared token works." : "The shared token was ended.",
  ];
  return heading(joined ? "good" : "plain", joined ? counted(joined, "member") : "No members yet", words.filter(Boolean).join(" "));
}

function paint({ listing, now }) {
  if (!listing) return;
  ({ sharedTokenWorks } = listing);
  const invite = el("button.small.primary", { "data-action": "invite" }, "Invite a machine");
  show(byId("members-tools"), viewer.isOperator ? invite : el("span.muted", operatorHint("invite and revoke")));
  show(byId("members"), memberRows(listing, now, viewer.isOperator));
  show(byId("shared-state"), sharedTokenWorks ? el("span.pill.accent", "works") : el("span.pill.plain", "ended"));
  show(byId("shared"), sharedTokenRows(listing, now));
}

function consequence(isMember) {
  if (!isMember) return "Its invitation stops working. If a machine has joined with it by now, that machine is cut off.";
  const words = "Its connections are cut at once, and answers on its box continue elsewhere. To return, it needs a new invitation.";
  return sharedTokenWorks ? `${words} If it also has the shared token, it can still enter with that.` : words;
}

const refresh = await watchRoom({ path: "/console/member-list", title: "Members", name: "The members page", verdict, paint, hasContent: (state) => state.listing });
runInviteForm(refresh);

onAction("revoke", async ({ dataset: { name, joined } }) => {
  if (!(await confirmed(`Revoke ${name}?`, consequence(joined !== undefined), "Revoke"))) return;
  try {
    const { unconfirmedRelays } = await ask("/console/revocations", { body: { name } });
    if (unconfirmedRelays) toast(`${name} is revoked here. ${unconfirmedWarning(unconfirmedRelays)}`, "warn");
    else toast(`${name} is revoked.`);
    await refresh();
  } catch (error) {
    toast(error.message, "bad");
  }
});
