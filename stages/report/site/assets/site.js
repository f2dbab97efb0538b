"use strict";
// Text enters a page only through `make`, as text nodes, so it is never read as markup.
const $ = (id) => document.getElementById(id);

function make(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

// Loads the chosen data file, which calls `receive`. A slow one must not replace a later choice.
function follow(use) {
  window.receive = (data) => {
    if (document.currentScript.getAttribute("src") === $("source").value) use(data);
  };
  $("source").onchange = () => {
    const script = Object.assign(document.createElement("script"), { src: $("source").value });
    $("count").textContent = "Loading…";
    $("rows").replaceChildren();
    script.onerror = () => ($("count").textContent = `${$("source").value} is missing.`);
    document.body.append(script);
  };
  $("source").onchange();
}

function paginate(items, size, draw, start = 0) {
  const shown = items.slice(start, start + size);
  const [first, last, all] = [start + 1, start + shown.length, items.length].map((n) =>
    n.toLocaleString("en"),
  );
  $("rows").replaceChildren(...shown.map(draw));
  $("count").textContent = items.length ? `${first} to ${last} of ${all}` : "Nothing matches.";
  for (const [id, next] of [["previous", start - size], ["next", start + size]]) {
    $(id).disabled = next < 0 || next >= items.length;
    $(id).onclick = () => paginate(items, size, draw, next);
  }
}
