// Sends the operator's orders to the boxes, and reports how each one ended.

import { ask } from "./api.js";
import { confirmed } from "./dialogs.js";
import { onAction } from "./dom.js";
import { dismissToasts, toast } from "./toasts.js";

const UNSEEN_MS = 30_000;

const awaited = new Map();

/** Returns the nonce under which the box reports on the order. */
export async function give(order) {
  const { nonce } = await ask("/console/orders", { body: order });
  dismissToasts(); // they were about earlier orders
  awaited.set(nonce, { node: order.node, seenAt: Date.now() });
  return nonce;
}

export function followOrders(boxes) {
  const operations = new Map(boxes.flatMap((box) => box.operations.map((one) => [one.nonce, one])));
  for (const [nonce, order] of awaited) {
    const outcome = operations.get(nonce)?.outcome;
    if (operations.has(nonce)) order.seenAt = Date.now();
    if (outcome) {
      awaited.delete(nonce);
      if (outcome.errorCode !== "cancelled") toast(`${outcome.message ?? outcome.error}`, outcome.ok ? "good" : "bad");
    } else if (Date.now() - order.seenAt > UNSEEN_MS) {
      awaited.delete(nonce);
      toast(`${order.node} has stopped reporting on the command. See its log, and try again.`, "bad");
    }
  }
}

/** `plan` gives the order, and the words to confirm if it needs confirming. */
function offer(action, plan) {
  onAction(action, async (button) => {
    const about = { ...button.dataset };
    const [order, ...question] = plan(about);
    if (question.length && !(await confirmed(...question))) return;
    await give({ node: about.node, action, ...order }).catch((error) => toast(error.message, "bad"));
  });
}

offer("unload", ({ node, model, gpu, stopsLoad, fromLibrary }) => [
  { model, gpu, stopLoad: "also" },
  `Unload ${model}?`,
  `It finishes its requests, and then leaves card ${gpu} of ${node}. Its files stay.` +
    (fromLibrary === undefined ? "" : " It is in the library, so it returns on demand, or at once if copies of it are kept.") +
    (stopsLoad === undefined ? "" : " The download that was to replace it stops too."),
  "Unload",
]);
offer("stop", ({ model, gpu }) => [
  { action: "unload", model, gpu, stopLoad: "only" },
  `Stop loading ${model}?`,
  "What has been downloaded stays on the box, and the card keeps what it serves now.",
  "Stop",
]);
offer("remove", ({ node, model, source }) => [
  { model: source, source }, // a box of an earlier release reads only `model`
  `Remove ${model}?`,
  `This deletes what was downloaded for ${source} from ${node}.`,
  "Remove",
]);
offer("drain", ({ node }) => [
  {},
  `Drain ${node}?`,
  "It finishes its requests and takes no more until you resume it. Its models stay loaded.",
  "Drain",
]);
offer("resume", () => [{}]);
offer("pause", ({ node }) => [
  {},
  `Pause ${node}?`,
  "Its answers move to other cards, and its engines stop and free their memory. It stays paused until it is resumed, also after a restart.",
  "Pause",
]);
offer("unpause", () => [{}]);

onAction("wake", async ({ dataset: { node } }) => {
  try {
    const { message } = await ask("/console/wakings", { body: { node } });
    dismissToasts();
    toast(message, "good");
  } catch (error) {
    toast(error.message, "bad");
  }
});
