// Has the gateway preview a fit or change the library, and follows that work to its end.

import { ask } from "./api.js";
import { toast } from "./toasts.js";

const PAUSE_MS = 250;
const LONGEST_SILENCE_MS = 30_000;

/** Starts a task. A mistake in the form is thrown from here. */
export const startTask = (body) => ask("/console/tasks", { body });

/** Returns the task's result, or throws its error. It stops early, with null, once `isWanted` says no. */
export async function resultOf(task, onProgress = () => {}, isWanted = () => true) {
  let heardAt = Date.now();
  while (!task.result) {
    if (task.error) throw new Error(task.error);
    onProgress(task);
    await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    if (!isWanted()) return null;
    try {
      task = await ask(`/console/tasks/${task.id}`);
      heardAt = Date.now();
    } catch (error) {
      if (error.code !== "silent" || Date.now() - heardAt > LONGEST_SILENCE_MS) throw error;
    }
  }
  return task.result;
}

export function announce(message, { warnings }) {
  toast([message, ...warnings].join(" "), warnings.length ? "warn" : "good");
}
