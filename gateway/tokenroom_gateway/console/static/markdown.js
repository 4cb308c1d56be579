// Renders an answer's Markdown. markdown-it only parses; the elements are built here, never from HTML.

import { el } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it/markdown-it.esm.min.mjs";

// A reference definition, such as `[1]: https://…`, would vanish from the answer.
const parser = new MarkdownIt({ html: false }).disable("reference");
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

const IN_WORD = /[A-Za-z0-9]/;
const HEADINGS = { h1: "h3", h2: "h3", h3: "h4", h4: "h5", h5: "h6" }; // the page has the first two

function link(href, title, children) {
  return el("a", { href, title: title ?? href, target: "_blank", rel: "noopener noreferrer" }, children);
}

function codeBlock({ content, info }) {
  const copy = el("button.small", { "data-action": "copy", "aria-label": "Copy the code" }, "Copy");
  return el("div.snippet", info.trim() && el("span.language", info.trim()), el("pre", content.replace(/\n$/, "")), copy);
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return build(token.children);
    case "fence":
    case "code_block":
      return codeBlock(token);
    case "code_inline":
      return el("code", token.content);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return el(token.tag);
    case "image": // a link, so that nothing is fetched unasked
      return link(token.attrGet("src"), token.attrGet("title"), token.content || token.attrGet("src"));
    default:
      return token.content;
  }
}

/** CommonMark reads `2**3 + 4**2` and `__init__` as emphasis. In an answer they are code. */
function isCode({ markup }, children, before, after) {
  const textOf = (token) => (token?.type === "text" ? token.content : "");
  if (IN_WORD.test(textOf(before).slice(-1) + textOf(after).slice(0, 1))) return true;
  return markup === "__" && children.length === 1 && /^\w+$/.test(children[0]);
}

function container(token, children, before, after) {
  const { tag, markup } = token;
  if (token.hidden) return children; // a paragraph of a tight list
  if ((tag === "em" || tag === "strong") && isCode(token, children, before, after)) return [markup, children, markup];
  if (tag === "a") return link(token.attrGet("href"), token.attrGet("title"), children);
  if (tag === "table") return el("div.table", { tabindex: 0 }, el("table", children));
  const attributes = { start: token.attrGet("start"), "data-align": token.attrGet("style")?.split(":")[1] };
  return el(HEADINGS[tag] ?? tag, attributes, children);
}

/** Turns a flat list of opening, closing and whole tokens into nodes. */
function build(tokens) {
  const open = [{ children: [] }];
  tokens.forEach((token, index) => {
    if (token.nesting > 0) {
      open.push({ token, children: [], before: tokens[index - 1] });
    } else if (token.nesting < 0) {
      const { token: opening, children, before } = open.pop();
      open.at(-1).children.push(container(opening, children, before, tokens[index + 1]));
    } else {
      open.at(-1).children.push(leaf(token));
    }
  });
  return open[0].children;
}

export const markdown = (text) => build(parser.parse(text, {}));
