// Keeps the keyboard's place when the focused element is moved, hidden or removed.

/** The element that last had the focus outside of a dialog, and then its ancestors. */
let trail = [];

const isShown = (element) => element.isConnected && element.checkVisibility();

/** A part of the page takes the focus if it has a `tabindex`, or passes it to its `data-focus`. */
function heirOf(element) {
  return element.dataset.focus ? document.getElementById(element.dataset.focus) : element.hasAttribute("tabindex") && element;
}

function restore() {
  const { activeElement: focused, body } = document;
  if (!trail.length || document.querySelector("dialog[open]") || (focused !== body && isShown(focused))) return;
  const heir = isShown(trail[0]) ? trail[0] : trail.filter(isShown).map(heirOf).find(Boolean);
  (heir ?? document.getElementById("main")).focus({ preventScroll: true });
}

document.addEventListener("focusin", (event) => {
  if (!event.target.closest("dialog")) trail = event.composedPath().filter((node) => node instanceof HTMLElement);
});
// A click on plain text gives the focus up on purpose.
document.addEventListener("pointerdown", (event) => {
  if (!event.target.closest("dialog")) trail = [];
});
new MutationObserver(restore).observe(document.body, { subtree: true, childList: true, attributeFilter: ["hidden", "open"] });
