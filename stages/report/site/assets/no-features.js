// The feature browser of a report that has no features: it says how to get those of a link.
"use strict";

function showLink() {
  const state = readState();
  $("problem").hidden = !state.run;
  $("problem").replaceChildren(...(state.run ? notCollected(state).parts : []));
}

addEventListener("hashchange", showLink);
showLink();
