-- One row for each latent; `key` is its `features` evaluation. `profile` is the decoder's mass in
-- each slot. The last three lists describe the top windows, strongest first.
CREATE TABLE feature_rows (
    key VARCHAR NOT NULL,
    feature INTEGER NOT NULL,
    rate DOUBLE NOT NULL,
    span DOUBLE,
    survival DOUBLE,
    profile FLOAT[] NOT NULL,
    activations FLOAT[] NOT NULL,
    sequences INTEGER[] NOT NULL,
    starts INTEGER[] NOT NULL
);

-- The sequences that top windows lie in. `starts` counts through `tokens` from 0, which is BOS.
CREATE TABLE feature_texts (
    key VARCHAR NOT NULL,
    sequence INTEGER NOT NULL,
    tokens VARCHAR[] NOT NULL
);

-- ExclusiveSelect: the feature that a position claims, and its contribution at every position.
CREATE TABLE exclusive_rows (
    key VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    token VARCHAR NOT NULL,
    feature INTEGER,
    contributions FLOAT[] NOT NULL
);

CREATE TABLE explanation_rows (
    key VARCHAR NOT NULL,
    feature INTEGER NOT NULL,
    explanation VARCHAR NOT NULL,
    safety VARCHAR
);

-- Explanations on the UMAP plane. `cluster` is NULL for noise.
CREATE TABLE cluster_rows (
    key VARCHAR NOT NULL,
    feature INTEGER NOT NULL,
    x DOUBLE NOT NULL,
    y DOUBLE NOT NULL,
    cluster INTEGER,
    label VARCHAR
);

-- `suite` is `features` for an explanation, and `preference` for a short label of Table 1.
-- Where several judges have explained a feature, `latest` marks the one last asked.
CREATE VIEW explanations AS
SELECT
    run, suite, feature, explanation, safety, w.facts ->> 'judge' AS judge, eval_id,
    row_number() OVER (PARTITION BY eval_id, feature ORDER BY asked DESC) = 1 AS latest
FROM explanation_rows
JOIN work w USING (key)
JOIN evaluations e ON eval_id = (w.facts ->> 'evaluation')
WHERE NOT superseded
QUALIFY row_number() OVER (
    PARTITION BY eval_id, feature, w.facts ->> 'judge' ORDER BY asked DESC
) = 1;

CREATE VIEW features AS
SELECT
    e.run, f.feature, rate, span, survival, explanation, safety, x.judge, profile,
    len(activations) AS examples, settings, e.eval_id
FROM feature_rows f
JOIN evaluations e ON e.eval_id = f.key
LEFT JOIN explanations x ON x.eval_id = f.key AND x.feature = f.feature AND latest
WHERE NOT superseded;

-- Top windows as text, with ten tokens on either side.
CREATE VIEW feature_windows AS
SELECT
    e.run, feature, rank, activation,
    array_to_string(tokens[greatest(start - 9, 1):start], '') AS before,
    array_to_string(tokens[start + 1:start + window_size], '') AS focus,
    array_to_string(tokens[start + window_size + 1:start + window_size + 10], '') AS after,
    sequence, start, eval_id
FROM (
    SELECT
        key, feature, generate_subscripts(starts, 1) AS rank, unnest(activations) AS activation,
        unnest(sequences) AS sequence, unnest(starts) AS start
    FROM feature_rows
)
JOIN feature_texts USING (key, sequence)
JOIN evaluations e ON eval_id = key
JOIN runs USING (run_id)
WHERE NOT superseded;

CREATE VIEW feature_clusters AS
SELECT run, suite, judge, settings, feature, x, y, cluster, label, eval_id
FROM cluster_rows
JOIN evaluations ON eval_id = key
WHERE NOT superseded;

CREATE VIEW exclusive_features AS
SELECT run, position, token, feature, contributions, key AS text_id
FROM exclusive_rows
JOIN work w USING (key)
JOIN runs ON run_id = (w.facts ->> 'run')
WHERE key NOT IN (SELECT eval_id FROM evaluations WHERE superseded);
