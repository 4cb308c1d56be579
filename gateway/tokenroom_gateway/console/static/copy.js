// Copies text to the clipboard, and makes each copy button copy the code beside it.

import { apiKey } from "./api.js";
import { onAction } from "./dom.js";
import { shellWord } from "./format.js";
import { toast } from "./toasts.js";

/** As in snippets.py. The key itself is never on the screen. */
const KEY_HEADER = "'Authorization: Bearer YOUR_API_KEY'";

/** Over plain HTTP there is no navigator.clipboard. */
function copyBySelecting(source, text) {
  getSelection().selectAllChildren(source);
  const exactly = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", exactly);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", exactly);
  if (copied) getSelection().removeAllRanges();
  return copied;
}

/** `source` is the element that shows the text. Returns whether it was copied. */
export async function copy(source, text, done = "Copied.") {
  const writing = navigator.clipboard?.writeText(text).then(() => true, () => false);
  const isCopied = (writing && (await writing)) || copyBySelecting(source, text);
  if (isCopied) toast(done);
  else toast("The browser would not copy it. It is selected, so copy it by hand.", "warn");
  return isCopied;
}

onAction("copy", (button) => {
  const source = button.parentElement.querySelector("pre, code");
  copy(source, source.textContent);
});

onAction("copy-with-key", (button) => {
  const [source, key] = [button.parentElement.querySelector("pre"), apiKey.get()];
  if (!key) return copy(source, source.textContent, "Copied. Replace YOUR_API_KEY with your key.");
  const text = source.textContent.replace(KEY_HEADER, () => shellWord(`Authorization: Bearer ${key}`));
  copy(source, text, "Copied, with your key.");
});
