"use strict";
let data;

// A verdict is the judge's answers as JSON, or the reason that there are none.
function verdict([rubric, judge, answers]) {
  const said = answers.startsWith("{")
    ? Object.entries(JSON.parse(answers)).map((pair) => pair.join(" ")).join(", ")
    : `no label (${answers})`;
  return make("p", "verdict", make("b", "", `${rubric}: ${said}`), ` by ${judge}`);
}

function side(heading, text, verdicts) {
  const said = verdicts ? verdicts.map(verdict) : [make("p", "verdict", "not judged")];
  const body = text === null ? [make("p", "note", "There is none for this prompt.")] : [...said, make("pre", "", text)];
  return make("div", "", make("h3", "", heading), ...body);
}

function pair(p) {
  const plain = p.paired === false ? "Unsteered (another sample)" : "Unsteered";
  return make(
    "article", "pair",
    make("p", "prompt", make("b", "", `${p.question_id} `), data.texts[p.prompt]),
    side(plain, data.texts[p.plain], p.plain_verdicts),
    side(`Steered at ${p.magnitude}`, data.texts[p.text], p.verdicts),
  );
}

$("setting").onchange = () => paginate(data.settings[$("setting").selectedIndex].pairs, 10, pair);
follow((received) => {
  data = received;
  $("setting").replaceChildren(...data.settings.map((own) => make("option", "", own.name)));
  $("setting").onchange();
});
