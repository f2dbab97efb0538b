-- What a judge is shown. `for_study` marks what a study needs, so `tempbench judge` can supply it.
CREATE TABLE judge_items (
    prompt_hash VARCHAR NOT NULL,
    rubric VARCHAR NOT NULL,
    fields JSON NOT NULL,
    for_study BOOLEAN NOT NULL
);

-- One row for each attempt. `judge_id` also pins a local judge's weights.
CREATE TABLE judge_replies (
    prompt_hash VARCHAR NOT NULL,
    rubric VARCHAR NOT NULL,
    judge VARCHAR NOT NULL,
    judge_id VARCHAR NOT NULL,
    status VARCHAR NOT NULL,
    raw_response VARCHAR,
    label DOUBLE,
    answers JSON,
    input_tokens BIGINT,
    output_tokens BIGINT,
    cost DOUBLE,
    batch_id VARCHAR,
    seconds DOUBLE,
    created_at TIMESTAMP NOT NULL
);

CREATE VIEW judge_calls AS
SELECT
    rubric, judge, prompt_hash, raw_response, label, status, answers,
    input_tokens, output_tokens, cost, seconds, created_at, batch_id,
    fields ->> 'prompt' AS prompt, fields ->> 'generation' AS generation
FROM judge_replies
LEFT JOIN (SELECT prompt_hash, any_value(fields) AS fields FROM judge_items GROUP BY 1)
    USING (prompt_hash);

-- `key` is a round of generation, and `position` the row's place in it.
CREATE TABLE generation_rows (
    key VARCHAR NOT NULL,
    position BIGINT NOT NULL,
    batch BIGINT NOT NULL,
    question_id VARCHAR NOT NULL,
    rollout INTEGER NOT NULL,
    feature BIGINT,
    control VARCHAR,
    magnitude DOUBLE NOT NULL,
    prompt VARCHAR NOT NULL,
    text VARCHAR NOT NULL,
    token_ids INTEGER[] NOT NULL
);

CREATE VIEW generations AS
SELECT
    r.run, if(control IS NULL, feature, NULL) AS feature, magnitude, prompt, text, control,
    if(control IS NULL, NULL, feature) AS draw, question_id, rollout,
    w.facts ->> 'study' AS study, w.facts ->> 'round' AS round, w.facts ->> 'model' AS model,
    len(token_ids) AS tokens, g.key AS round_id, position
FROM generation_rows g
JOIN work w USING (key)
LEFT JOIN runs r ON r.run_id = (w.facts ->> 'run');

-- The features that each step of a study kept, best first.
CREATE VIEW selections AS
SELECT
    r.run, w.facts ->> 'study' AS study, w.facts ->> 'stage' AS stage, w.key AS selection_id,
    unnest((w.facts -> 'features')::BIGINT[]) AS feature,
    generate_subscripts((w.facts -> 'features')::BIGINT[], 1) AS rank,
    unnest((w.facts -> 'scores')::DOUBLE[]) AS score
FROM work w
JOIN runs r ON r.run_id = (w.facts ->> 'run')
WHERE w.kind = 'selection' AND w.status = 'done';

-- The questions of a backtracking study. `stratum` is NULL in a cohort that a user supplied.
CREATE TABLE cohorts (
    key VARCHAR NOT NULL,
    position BIGINT NOT NULL,
    question_id VARCHAR NOT NULL,
    problem VARCHAR NOT NULL,
    answer VARCHAR NOT NULL,
    stratum VARCHAR
);

-- A study's measurements at each magnitude; `key` is its evaluation.
CREATE TABLE steering_points (
    key VARCHAR NOT NULL,
    feature BIGINT NOT NULL,
    magnitude DOUBLE NOT NULL,
    metric VARCHAR NOT NULL,
    value DOUBLE,
    low DOUBLE,
    high DOUBLE,
    n BIGINT NOT NULL
);

CREATE VIEW steering_curves AS
SELECT
    r.run, arch, variant, seed, smoke, w.facts ->> 'control' AS control,
    suite, e.cache, e.model, e.layer, data, judge, settings, protocol, eval_id,
    feature, magnitude, metric, value, low, high, n
FROM steering_points p
JOIN evaluations e ON eval_id = p.key
JOIN work w USING (key)
LEFT JOIN runs r USING (run_id)
WHERE e.status = 'done' AND NOT superseded;
