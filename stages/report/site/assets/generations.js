// The generations: for each prompt, a row of texts for each direction and a column for each magnitude.
"use strict";

const PAGE_SIZE = 5;
/** What sets the length of a write of magnitude 1, in each study. */
const UNITS = {
  prompt: "the median norm of the layer's activations",
  backtracking: "by default the norm of the backtracking sentences' difference of means",
  misalignment: "one unit of the residual stream",
};
const MODES = {
  V0: "the feature's decoder direction, averaged over its window,",
  V1: "the decoder directions of the feature's positions in turn",
  V2: "the decoder directions of the feature's positions, as a trailing window,",
  V4: "the feature's pre-image under the encoder",
};

const signed = (magnitude) => (magnitude > 0 ? `+${magnitude}` : `−${-magnitude}`);
const directionOf = ({ feature }) =>
  feature === null ? "random directions" : `feature ${feature}`;

function samplingText({ temperature, top_k, top_p, repetition_penalty, max_tokens, seed }) {
  const words = temperature ? [`Temperature ${temperature}`] : ["Greedy"];
  if (temperature && top_k) words.push(`top-k ${top_k}`);
  if (temperature && top_p < 1) words.push(`top-p ${top_p}`);
  if (repetition_penalty !== 1) words.push(`repetition penalty ${repetition_penalty}`);
  return [...words, `at most ${counted(max_tokens)} tokens`, `seed ${seed}`].join(", ");
}

function featureName(run, feature) {
  return make("a", { href: `features.html${fragment({ run, feature })}` }, `feature ${feature}`);
}

/** Return pairs of a term and its description, which say how a setting's texts were made. */
function method({ run, study, model }, { feature, sampling, write }) {
  const length = [write && Number(write.norm.toPrecision(4)), UNITS[study]]
    .filter(Boolean)
    .join(", which is ");
  const pairs = [
    ["Model", model],
    [
      "Direction",
      feature === null ? "Random ones only" : [featureName(run, feature), ` of ${nameOf(run)}`],
    ],
    ["Unit", `Magnitude 1 adds a vector whose length is ${length}.`],
    ["Sampling", `${samplingText(sampling)}.`],
    [
      "Controls",
      "Magnitude 0 is unsteered. A random direction is as long as the feature's, and is sampled alike.",
    ],
  ];
  if (write) {
    const what = feature === null ? "each direction" : MODES[write.mode];
    const where = write.prompt ? "every position" : "the generated positions";
    pairs.splice(2, 0, [
      "Write",
      `Mode ${write.mode} adds ${what} to layer ${write.layer}, at ${where}.`,
    ]);
  }
  if (study === "backtracking")
    pairs.push(["Start", "Each text continues the first quarter of the model's own answer."]);
  return pairs;
}

/** Show a judge's answers, which are JSON, or the reason that there are none. */
function verdict([rubric, judge, answers]) {
  const said = answers.startsWith("{")
    ? Object.entries(JSON.parse(answers))
        .map((pair) => pair.join(" "))
        .join(", ")
    : `no label (${answers})`;
  return make("p", { class: "verdict" }, make("b", {}, `${rubric}: ${said}`), ` by ${judge}`);
}

function cell(texts, made, attributes = {}) {
  if (!made) return make("td", attributes, note("Not generated."));
  const text = make("pre", { dir: "auto" }, texts[made.text]);
  return make("td", attributes, (made.verdicts ?? []).map(verdict), text);
}

function comparison(
  state,
  texts,
  feature,
  { question, rollout, prompt, unsteered, paired, steered },
) {
  const magnitudes = [...new Set([0, ...steered.map((made) => made.magnitude)])].sort(
    (a, b) => a - b,
  );
  const directions = [...Map.groupBy(steered, (made) => made.draw)];
  const zero =
    paired === false ? "0 (control: unsteered, another sample)" : "0 (control: unsteered)";
  const headings = [
    "magnitude",
    ...magnitudes.map((magnitude) => (magnitude ? signed(magnitude) : zero)),
  ];
  const rows = directions.map(([draw, own], place) => {
    const name =
      draw === null ? featureName(state.run, feature) : `control: random direction ${draw}`;
    const cells = magnitudes.map((magnitude) => {
      if (magnitude)
        return cell(
          texts,
          own.find((made) => made.magnitude === magnitude),
        );
      return place
        ? null
        : cell(texts, unsteered, { rowspan: directions.length, class: "unsteered" });
    });
    return make(
      "tr",
      draw === null ? {} : { class: "control" },
      make("th", { scope: "row" }, name),
      cells,
    );
  });
  const title = state.study === "prompt" ? "Prompt" : `Question ${question}, sample ${rollout + 1}`;
  const head = make(
    "thead",
    {},
    make(
      "tr",
      {},
      headings.map((heading) => make("th", { scope: "col" }, heading)),
    ),
  );
  const region = {
    class: "scroll",
    tabindex: 0,
    role: "region",
    "aria-label": `${title}: texts by magnitude`,
  };
  return make(
    "article",
    { class: "comparison" },
    make("h2", {}, title),
    make("p", { class: "prompt", dir: "auto" }, texts[prompt]),
    make("div", region, make("table", {}, head, make("tbody", {}, rows))),
  );
}

/** Name each setting, with its sampling and mode where another has the same feature and round. */
function settingNames(settings) {
  const names = settings.map((own) =>
    own.round === "prompt" ? directionOf(own) : `${directionOf(own)} (${own.round})`,
  );
  return settings.map(({ sampling, write }, i) => {
    const shared = names.indexOf(names[i]) !== names.lastIndexOf(names[i]);
    return shared
      ? [names[i], write?.mode, samplingText(sampling)].filter(Boolean).join(", ")
      : names[i];
  });
}

function draw(state, { settings, texts }) {
  const ofFeature = (own) => String(own.feature) === state.feature;
  const setting = settings[Number(state.setting)] ?? settings.find(ofFeature) ?? settings[0];
  $("setting").replaceChildren(...settingNames(settings).map((name) => make("option", {}, name)));
  $("setting").selectedIndex = settings.indexOf(setting);
  $("method").replaceChildren(...definitions(method(state, setting)));
  const shown = turnTo(state.page, setting.comparisons, PAGE_SIZE);
  $("rows").replaceChildren(...shown.map((own) => comparison(state, texts, setting.feature, own)));
}

function unknown({ run }) {
  return new Problem(
    `This report has no such generations${run ? ` of ${nameOf(run)}` : ""}. Choose a study above.`,
  );
}

$("setting").addEventListener("change", () =>
  go({ setting: $("setting").selectedIndex, feature: null, page: null }),
);

start({ draw, unknown });
