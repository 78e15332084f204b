// Shows a text that grows. Only its last blocks are parsed again, and nodes change in place, so a selection stays.

import { parseBlocks } from "./markdown.js";

// The last block may yet join the one before it, as "2" does a list when its "." comes.
const OPEN_BLOCKS = 2;

export class MarkdownView {
  #text = "";
  #growing = false;
  #settledBlocks = 0;
  #settledLength = 0;

  constructor(node) {
    this.node = node;
  }

  show(source, growing) {
    if (source === this.#text && growing === this.#growing) return;
    // A whole text is parsed as one, since a link may be defined far from its use.
    if (!growing || !source.startsWith(this.#text)) this.#settledBlocks = this.#settledLength = 0;
    this.#text = source;
    this.#growing = growing;

    const tail = source.slice(this.#settledLength);
    const blocks = parseBlocks(tail);
    patchChildren(this.node, blocks.map(({ node }) => node), this.#settledBlocks);
    const settled = blocks.length - OPEN_BLOCKS;
    if (settled > 0) {
      this.#settledBlocks += settled;
      this.#settledLength += tail.split(/(?<=\n|\r(?!\n))/, blocks[settled].line).join("").length;
    }
  }
}

function patchChildren(parent, wanted, skipped = 0) {
  const present = [...parent.childNodes].slice(skipped);
  wanted.forEach((node, index) => (present[index] ? patch(present[index], node) : parent.append(node)));
  for (const node of present.slice(wanted.length)) node.remove();
}

function patch(present, wanted) {
  if (present.isEqualNode(wanted) || present.matches?.("button.copy-code")) return; // that may be saying "Copied"
  if (present.nodeType === Node.TEXT_NODE && wanted.nodeType === Node.TEXT_NODE) patchText(present, wanted.data);
  else if (present.cloneNode().isEqualNode(wanted.cloneNode())) patchChildren(present, [...wanted.childNodes]);
  else present.replaceWith(wanted);
}

function patchText(node, text) {
  const old = node.data;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}
