-- Reasoning traces. `sentences` is a list of {start, end, is_backtracking}, in characters.
CREATE TABLE traces (
    key VARCHAR NOT NULL,
    question_id VARCHAR NOT NULL,
    prompt VARCHAR,
    trace VARCHAR NOT NULL,
    sentences JSON NOT NULL
);

-- Unsteered answers, judged from 0 to 100. A failed verdict is NULL.
CREATE TABLE rollouts (
    key VARCHAR NOT NULL,
    question_id VARCHAR NOT NULL,
    question VARCHAR NOT NULL,
    answer VARCHAR NOT NULL,
    aligned DOUBLE,
    coherent DOUBLE
);

-- A score on each of many resamplings of its tasks, questions or rows. Evaluations that share a
-- protocol share the resamplings, so their draws are paired.
CREATE TABLE resamples (
    key VARCHAR NOT NULL,
    metric VARCHAR NOT NULL,
    budget INTEGER,
    unit VARCHAR NOT NULL,
    units INTEGER NOT NULL,
    draws DOUBLE[] NOT NULL
);

-- The features that a suite ranked first. `delta` is the difference of means that ranks them.
CREATE TABLE ranked_features (
    key VARCHAR NOT NULL,
    task VARCHAR,
    feature INTEGER NOT NULL,
    rank INTEGER NOT NULL,
    delta DOUBLE NOT NULL,
    auc DOUBLE,
    length_r DOUBLE,
    tier VARCHAR
);

CREATE TABLE ranked_examples (
    key VARCHAR NOT NULL,
    task VARCHAR,
    feature INTEGER NOT NULL,
    rank INTEGER NOT NULL,
    activation DOUBLE NOT NULL,
    label VARCHAR NOT NULL,
    text VARCHAR NOT NULL
);

-- `auc` is the feature's own on the held-out rows, turned by the `sign` of the training rows.
CREATE VIEW probe_features AS
SELECT run, task, feature, rank, sign(delta)::INTEGER AS sign, auc, delta, data, settings, eval_id
FROM ranked_features
JOIN evaluations ON eval_id = key
WHERE suite = 'probing' AND status = 'done' AND NOT superseded;

CREATE VIEW preference_features AS
SELECT run, feature, rank, delta, length_r, tier, data, settings, eval_id
FROM ranked_features
JOIN evaluations ON eval_id = key
WHERE suite = 'preference' AND status = 'done' AND NOT superseded;

CREATE VIEW feature_examples AS
SELECT run, suite, task, feature, rank, activation, label, text, data, settings, eval_id
FROM ranked_examples
JOIN evaluations ON eval_id = key
WHERE status = 'done' AND NOT superseded;
