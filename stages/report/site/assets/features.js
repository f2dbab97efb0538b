"use strict";
const CONTEXT = 10;
let about, texts, features, searchable;

const fixed = (value, digits) => (value === null ? "" : value.toFixed(digits));
const percent = (rate) => `${Number((100 * rate).toPrecision(2))}%`;
const oneLine = (tokens) => tokens.join("").replaceAll("\n", "↵");

function excerpt(f, i, reach) {
  const tokens = texts[f.sequences[i]], start = f.starts[i];
  let end = start + about.window_size;
  // A character of several tokens is the last one's text, which a cut sequence may lack.
  while (tokens[end - 1] === "") end++;
  const cut = end > tokens.length ? "\ufffd" : "";
  const mark = make("mark", "", oneLine(tokens.slice(start, end)) + cut);
  mark.style.setProperty("--strength", `${12 + (28 * f.activations[i]) / f.activations[0]}%`);
  const before = tokens.slice(Math.max(0, start - reach), start);
  return make("span", "excerpt", oneLine(before), mark, oneLine(tokens.slice(end, end + reach)));
}

function profile(f) {
  const n = f.profile.length, top = Math.max(...f.profile), overLayers = about.window_size < n;
  const bars = f.profile.map((share, i) => {
    const bar = make("i", ""), layer = about.layer - Math.floor(n / 2) + i;
    bar.style.height = `${(56 * share) / top}px`;
    const name = overLayers ? `layer ${layer}` : i === n - 1 ? "t" : `t−${n - 1 - i}`;
    return make("div", "", `${Math.round(100 * share)}%`, bar, name);
  });
  const heading = make("h3", "", `Decoder mass by ${overLayers ? "layer" : "position"}`);
  return n > 1 ? [heading, make("div", "profile", ...bars)] : [];
}

function open(f) {
  const details = [`fires in ${percent(f.rate)} of windows`, `span ${fixed(f.span, 2)}`];
  if (f.survival !== null) details.push(`survival ${fixed(f.survival, 2)}`);
  if (f.gap !== null) details.push(`preference gap ${f.gap.toPrecision(3)}, length r ${fixed(f.r, 2)}`);
  const words = f.explanation
    ? [make("p", "", f.explanation), make("p", "note", `By ${f.judge}. Safety tag: ${f.safety ?? "not given"}.`)]
    : [make("p", "note", "No explanation yet. ", make("code", "", "tempbench judge explain"), " writes one, given three windows.")];
  if (f.label) words.push(make("p", "", `Label on preference data: ${f.label}`));
  const windows = f.starts.map((_, i) =>
    make("li", "", make("b", "", f.activations[i].toPrecision(3)), excerpt(f, i, CONTEXT)),
  );
  $("detail").replaceChildren(
    make("h2", "", `Feature ${f.feature}`), ...words, make("p", "note", details.join(" · ")), ...profile(f),
    make("h3", "", windows.length ? "Top windows" : "It never fired"), make("ol", "", ...windows),
  );
  for (const row of $("rows").children) row.classList.toggle("open", row.feature === f);
}

function row(f) {
  const words = f.explanation ?? f.label ?? (f.starts.length ? excerpt(f, 0, 3) : "never fired");
  const tag = f.safety && f.safety !== "NONE" ? [make("span", "tag", f.safety), " "] : [];
  const numbers = [percent(f.rate), fixed(f.span, 2), fixed(f.survival, 2), f.gap?.toPrecision(2) ?? ""];
  const cells = [make("td", "", make("button", "", f.feature)), make("td", "words", ...tag, words)];
  const node = make("tr", "", ...cells, ...numbers.map((n) => make("td", "", n)));
  return Object.assign(node, { feature: f, onclick: () => open(f) });
}

// Each sequence in lower case, with where each token starts in it. Made at the first search.
function index(tokens) {
  const lower = tokens.map((token) => token.toLowerCase()), at = [0];
  for (const token of lower) at.push(at.at(-1) + token.length);
  return { text: lower.join(""), at };
}

function matcher(query, scope) {
  if (!query) return () => true;
  if (/^#\d+$/.test(query)) return (f) => f.feature === Number(query.slice(1));
  searchable ??= Object.entries(texts).map(([number, tokens]) => [Number(number), index(tokens)]);
  const hits = new Map(scope === "explanations" ? [] : searchable.filter(([, s]) => s.text.includes(query)));
  const reach = scope === "context" ? CONTEXT : 0;
  const holds = (s, start) =>
    s?.text.slice(s.at[Math.max(0, start - reach)], s.at[start + about.window_size + reach]).includes(query);
  return (f) =>
    [f.explanation, f.label, f.safety].some((text) => text?.toLowerCase().includes(query)) ||
    f.starts.some((start, i) => holds(hits.get(f.sequences[i]), start));
}

function update() {
  const found = features.filter(matcher($("search").value.trim().toLowerCase(), $("scope").value));
  const key = $("sort").value, sign = $("rising").checked ? 1 : -1;
  // Features that never fired, or lack the value, come last in either order.
  const lacks = (f) => f[key] === null || (key !== "feature" && !f.rate);
  found.sort((a, b) => lacks(a) - lacks(b) || sign * (Math.abs(a[key]) - Math.abs(b[key])));
  paginate(found, 20, row);
  if (found.length) open(found[0]);
  else $("detail").replaceChildren();
}

for (const id of ["search", "scope", "sort", "rising"]) $(id).oninput = () => features && update();
follow((data) => {
  ({ about, texts, features, searchable } = data);
  document.body.style.setProperty("--arch", about.colour);
  const count = (test) => features.filter(test).length.toLocaleString("en");
  $("about").textContent =
    `${about.arch}${about.smoke ? " (a smoke run)" : ""} on ${about.model} layer ${about.layer}, reading ${about.data}. ` +
    `${count(() => true)} features, of which ${count((f) => f.rate)} fired and ${count((f) => f.explanation)} have a model's explanation.`;
  update();
});
