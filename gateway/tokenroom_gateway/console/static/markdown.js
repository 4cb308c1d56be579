// Renders a little Markdown: code, bold and headings, but no links or images.

import { el } from "./dom.js";

function inline(text) {
  return text.split(/(`[^`\n]+`|\*\*[^*\n]+\*\*|^#{1,6} .+$)/m).map((part, index) => {
    if (index % 2 === 0) return part;
    if (part.startsWith("`")) return el("code", part.slice(1, -1));
    return el("strong", part.replace(/^#+ |\*\*/g, ""));
  });
}

export function markdown(text) {
  return text.split(/^ *```.*$/m).map((part, index) => {
    if (index % 2 === 0) return part.trim() && el("p", inline(part.trim()));
    const copy = el("button.small", { "data-action": "copy", "aria-label": "Copy the code" }, "Copy");
    return el("div.snippet", el("pre", part.replace(/^\n|\n$/g, "")), copy);
  });
}
