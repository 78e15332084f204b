// Markdown as elements. markdown-it parses it, and the elements are made from its tokens: no HTML is ever parsed.

import MarkdownIt from "../vendor/markdown-it.esm.min.mjs";
import { button, element } from "./dom.js";

const parser = new MarkdownIt({ html: false, linkify: true, breaks: true });
parser.linkify.set({ fuzzyLink: false }); // or "main.py" would be a link
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

/** The text's outermost blocks, each as its `node` and the `line` on which it starts. */
export function parseBlocks(text) {
  const tokens = parser.parse(text, {});
  const lines = tokens.filter(({ level, nesting }) => level === 0 && nesting >= 0).map(({ map }) => map[0]);
  return [...build(tokens).children].map((node, index) => ({ node, line: lines[index] }));
}

function build(tokens) {
  const open = [document.createDocumentFragment()];
  for (const token of tokens) {
    if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else if (token.nesting < 0) open.pop();
    else open.at(-1).append(leaf(token));
  }
  open[0].normalize();
  return open[0];
}

function container(token) {
  switch (token.type) {
    case "link_open":
      return link(token.attrGet("href"));
    case "ordered_list_open":
      return element("ol", { start: token.attrGet("start") ?? 1, dir: "auto" });
    case "heading_open": // under the page's own two levels
      return element(`h${Math.min(6, Number(token.tag[1]) + 2)}`, { dir: "auto" });
    case "th_open":
    case "td_open": // the security policy forbids style attributes
      return element(token.tag, { className: token.attrGet("style")?.replace("text-align:", "align-") ?? "" });
    default:
      return element(token.tag, token.block && token.level === 0 ? { dir: "auto" } : {});
  }
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return build(token.children);
    case "fence":
    case "code_block":
      return codeBlock(token.content.replace(/\n$/, ""), token.info.trim().split(/\s/)[0]);
    case "code_inline":
      return element("code", {}, token.content);
    case "image": // fetching it would tell its host what the model put in the address
      return link(token.attrGet("src"), `Picture: ${token.content || token.attrGet("src")}`);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return element(token.tag);
    default:
      return token.content;
  }
}

function link(href, ...children) {
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, ...children);
}

function codeBlock(code, language) {
  const copy = Object.assign(button("Copy", "copy-code quiet", null), { ariaLabel: "Copy the code" });
  const bar = element("div", { className: "code-bar" }, element("span", {}, language), copy);
  return element("div", { className: "code" }, bar, element("pre", { tabIndex: 0 }, element("code", {}, code)));
}
