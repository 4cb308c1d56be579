// Makes each copy button copy the code beside it.

import { onAction } from "./dom.js";
import { toast } from "./toasts.js";

/** Over plain HTTP there is no navigator.clipboard. */
function copyBySelecting(source) {
  getSelection().selectAllChildren(source);
  const exactly = (event) => {
    event.clipboardData.setData("text/plain", source.textContent);
    event.preventDefault();
  };
  document.addEventListener("copy", exactly);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", exactly);
  if (copied) getSelection().removeAllRanges();
  return copied;
}

onAction("copy", async (button) => {
  const source = button.parentElement.querySelector("pre, code");
  const writing = navigator.clipboard?.writeText(source.textContent).then(() => true, () => false);
  if ((writing && (await writing)) || copyBySelecting(source)) toast("Copied.");
  else toast("The browser would not copy it. It is selected, so copy it by hand.", "warn");
});
