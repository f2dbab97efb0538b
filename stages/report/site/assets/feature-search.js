// Which features a state's search and filters find, and in what order.
"use strict";

/** What a match counts for when it is only part of a word, or only near a window. */
const PART_OF_A_WORD = 0.2;
const IN_THE_CONTEXT = 0.2;
/** Each filter's measure, with the factor by which its field is scaled. */
const FILTERS = { rate: 100, span: 1, survival: 1 };

/** Return the feature that a query such as "375" or "#375" names, or null. */
function numberIn(query = "") {
  return /^#?\d+$/.test(query.trim()) ? Number(query.replace("#", "")) : null;
}

/** Yield the place and the worth of each match in a text. */
function* matches(text, query) {
  const joined = (at) => /^[\p{L}\p{N}]{2}$/u.test(text.slice(Math.max(0, at - 1), at + 1));
  for (let at = text.indexOf(query); at >= 0; at = text.indexOf(query, at + 1)) {
    yield { at, worth: joined(at) || joined(at + query.length) ? PART_OF_A_WORD : 1 };
  }
}

/** Score words about a feature. They must hold every term, and count double with the phrase. */
function wordsScore(words, query) {
  const text = words.toLowerCase();
  const best = (term) => Math.max(0, ...Array.from(matches(text, term), (match) => match.worth));
  return (Math.min(...query.split(/\s+/).map(best)) + best(query)) / 2;
}

/** Join each sequence's tokens in lower case, and note the token that each character is in. */
function searchable(texts) {
  return Object.entries(texts).map(([sequence, tokens]) => {
    const lower = tokens.map((text) => text.toLowerCase());
    const owners = lower.flatMap((text, place) => Array(text.length).fill(place));
    return { sequence: Number(sequence), text: lower.join(""), owners, length: tokens.length };
  });
}

/** For each sequence that holds the query, return what each token's best match is worth. */
function tokenScores(data, query) {
  data.searchable ??= searchable(data.texts);
  const scores = new Map();
  for (const { sequence, text, owners, length } of data.searchable) {
    for (const { at, worth } of matches(text, query)) {
      if (!scores.has(sequence)) scores.set(sequence, new Float32Array(length));
      const own = scores.get(sequence);
      for (const place of owners.slice(at, at + query.length))
        own[place] = Math.max(own[place], worth);
    }
  }
  return scores;
}

/**
 * Return a function that gives a feature's relevance, or 0. Its explanation counts for up to 1,
 * and so do its top windows, by the share of them that hold the query.
 */
function relevance(data, query, scope) {
  const { window_size: size, examples } = data.about;
  const number = numberIn(query);
  const scores = scope === "explanations" ? new Map() : tokenScores(data, query);
  const reach = scope === "context" ? CONTEXT : 0;

  function windowScore(own, start) {
    let best = 0;
    for (let place = Math.max(0, start - reach); own && place < start + size + reach; place++) {
      const inside = place >= start && place < start + size;
      best = Math.max(best, (own[place] ?? 0) * (inside ? 1 : IN_THE_CONTEXT));
    }
    return best;
  }

  return (f) => {
    if (f.feature === number) return Infinity;
    const words = [f.explanation, f.label].map((text) => (text ? wordsScore(text, query) : 0));
    const tagged = f.safety !== "NONE" && f.safety?.toLowerCase() === query;
    const windows = f.starts.reduce(
      (sum, start, i) => sum + windowScore(scores.get(f.sequences[i]), start),
      0,
    );
    return Math.max(...words, tagged ? 1 : 0) + windows / examples;
  };
}

/** Return the state's filters as {measure, low, high}. */
function rangesIn(state) {
  const bound = (name, scale) => Number.parseFloat(state[name]) / scale;
  return Object.entries(FILTERS)
    .map(([measure, scale]) => ({
      measure,
      low: bound(`min_${measure}`, scale),
      high: bound(`max_${measure}`, scale),
    }))
    .filter(({ low, high }) => !Number.isNaN(low) || !Number.isNaN(high));
}

/** Return the features that match a state, in the order of the measure `sort`. */
function search(data, state, sort) {
  const query = (state.q ?? "").trim().toLowerCase();
  const score = query ? relevance(data, query, state.in) : () => 1;
  const ranges = rangesIn(state);
  const passes = (f) =>
    ranges.every(({ measure: m, low, high }) => f[m] !== null && !(f[m] < low || f[m] > high));
  const sign = (sort === "feature") === Boolean(state.reverse) ? -1 : 1;

  function rank(f, worth) {
    if (worth === Infinity) return -Infinity;
    if (sort === "relevance") return sign * worth;
    // A feature that lacks the measure, or never fired, comes last in either order.
    if (f[sort] === null || (sort !== "feature" && !f.rate)) return Infinity;
    return sign * Math.abs(f[sort]);
  }

  return data.features
    .map((f) => ({ f, worth: score(f) }))
    .filter(({ f, worth }) => worth === Infinity || (worth > 0 && passes(f)))
    .map(({ f, worth }) => ({ f, place: rank(f, worth) }))
    .sort((a, b) => a.place - b.place || a.f.feature - b.f.feature)
    .map(({ f }) => f);
}
