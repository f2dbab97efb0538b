-- One row for each latent that fires. `key` is the work whose metadata names the `features`
-- evaluation, and which adds to `feature_texts` the sequences that the evaluation did not keep.
CREATE TABLE detail_rows (
    key VARCHAR NOT NULL,
    feature INTEGER NOT NULL,
    histogram INTEGER[] NOT NULL,
    -- Held-out windows, strongest first, and windows in which it does not fire.
    activations FLOAT[] NOT NULL,
    percentiles TINYINT[] NOT NULL,
    sequences INTEGER[] NOT NULL,
    starts INTEGER[] NOT NULL,
    silent_sequences INTEGER[] NOT NULL,
    silent_starts INTEGER[] NOT NULL,
    -- For each top and then each held-out window, its tokens' percentages of the activation.
    shares TINYINT[][] NOT NULL,
    promoted VARCHAR[] NOT NULL,
    promoted_logits FLOAT[] NOT NULL,
    suppressed VARCHAR[] NOT NULL,
    suppressed_logits FLOAT[] NOT NULL
);

CREATE TABLE neighbour_rows (
    key VARCHAR NOT NULL,
    feature INTEGER NOT NULL,
    neighbours INTEGER[] NOT NULL,
    cosines FLOAT[] NOT NULL,
    positions INTEGER[] NOT NULL
);

-- `control` is the accuracy on the same windows with the explanation of the feature `other`.
CREATE TABLE detection_rows (
    key VARCHAR NOT NULL,
    feature INTEGER NOT NULL,
    detection DOUBLE NOT NULL,
    control DOUBLE NOT NULL,
    other INTEGER NOT NULL
);

-- The current work that adds to each `features` evaluation, and the evaluation itself.
CREATE VIEW feature_work AS
SELECT key, main.eval_id, main.run, w.facts ->> 'rival' AS rival_id
FROM work w
JOIN evaluations own ON own.eval_id = key
JOIN evaluations main ON main.eval_id = coalesce(w.facts ->> 'evaluation', key)
WHERE own.suite = 'features' AND NOT own.superseded AND NOT main.superseded;

CREATE VIEW feature_sequences AS
SELECT run, sequence, tokens, eval_id FROM feature_texts JOIN feature_work USING (key);

CREATE VIEW feature_details AS
SELECT run, d.* EXCLUDE (key), eval_id FROM detail_rows d JOIN feature_work USING (key);

CREATE VIEW feature_neighbours AS
SELECT
    w.run, feature, generate_subscripts(neighbours, 1) AS rank, rival.run AS rival,
    unnest(neighbours) AS neighbour, unnest(cosines) AS cosine, unnest(positions) AS position,
    eval_id
FROM neighbour_rows
JOIN feature_work w USING (key)
JOIN runs rival ON rival.run_id = rival_id;

-- Each tested explanation's last score.
CREATE VIEW detections AS
SELECT
    run, feature, explanation, detection, d.control, other, w.facts ->> 'judge' AS judge, eval_id
FROM detection_rows d
JOIN feature_work USING (key)
JOIN work w USING (key)
JOIN (SELECT key, feature AS explained, explanation FROM explanation_rows) x
    ON x.key = (w.facts ->> 'explanation') AND explained = feature
QUALIFY row_number() OVER (
    PARTITION BY eval_id, feature, explanation, w.facts ->> 'judge' ORDER BY w.asked DESC
) = 1;

-- Windows of three kinds as text: 'top', 'held out' and 'silent'. A character of several tokens is
-- the text of the last one, so a focus goes on to the next token with text, or ends in U+FFFD.
CREATE VIEW example_windows AS
WITH places AS (
    SELECT
        key AS eval_id, feature, 'top' AS kind, generate_subscripts(starts, 1) AS rank,
        unnest(activations) AS activation, NULL::TINYINT AS percentile,
        unnest(sequences) AS sequence, unnest(starts) AS start
    FROM feature_rows
    UNION ALL
    SELECT
        eval_id, feature, 'held out', generate_subscripts(starts, 1), unnest(activations),
        unnest(percentiles), unnest(sequences), unnest(starts)
    FROM feature_details
    UNION ALL
    SELECT
        eval_id, feature, 'silent', generate_subscripts(silent_starts, 1), 0::FLOAT, NULL,
        unnest(silent_sequences), unnest(silent_starts)
    FROM feature_details
),
windows AS (
    SELECT
        run, places.*, tokens,
        start + window_size - 1
            + list_position([t <> '' FOR t IN tokens[start + window_size:]], true) AS stop
    FROM places JOIN feature_sequences USING (eval_id, sequence) JOIN runs USING (run)
)
SELECT
    run, feature, kind, rank, activation, percentile,
    array_to_string(tokens[greatest(start - 9, 1):start], '') AS before,
    array_to_string(tokens[start + 1:coalesce(stop, len(tokens))], '')
        || if(stop IS NULL, chr(65533), '') AS focus,
    array_to_string(tokens[coalesce(stop, len(tokens)) + 1:coalesce(stop, len(tokens)) + 10], '')
        AS after,
    sequence, start, eval_id
FROM windows;

CREATE OR REPLACE VIEW feature_windows AS
SELECT * EXCLUDE (kind, percentile) FROM example_windows WHERE kind = 'top';

-- How far a feature is an ordered pattern of several tokens. A position counts with its mean share
-- of the activation, or 1/T where none was recorded, times the chance that two top windows from
-- different sequences hold the same token there. The position that counts most is left out, and
-- the rest is scaled by 1 - survival. A feature that fires under 30 times has too little to go by.
CREATE VIEW feature_patterns AS
WITH measured AS (
    SELECT f.*, window_size, len(starts) AS examples
    FROM feature_rows f
    JOIN work w USING (key)
    JOIN runs ON run_id = (w.facts ->> 'run')
    WHERE window_size > 1 AND len(starts) > 1
        AND round(rate * (w.facts ->> 'windows')::BIGINT) >= 30
),
windows AS (
    SELECT
        key AS eval_id, feature, survival, window_size, examples, unnest(m.sequences) AS sequence,
        unnest(m.starts) AS start, unnest(shares[:examples]) AS shares
    FROM measured m
    LEFT JOIN (SELECT eval_id AS key, feature, shares FROM feature_details) USING (key, feature)
),
each_token AS (
    SELECT
        run, eval_id, feature, survival, window_size, examples, sequence,
        unnest(range(window_size)) AS position, unnest(shares) / 100 AS share,
        lower(trim(unnest(tokens[start + 1:start + window_size]))) AS token
    FROM windows JOIN feature_sequences USING (eval_id, sequence)
),
repeats AS (
    SELECT
        run, eval_id, feature, survival, examples, position, token,
        count(DISTINCT sequence) AS times, sum(coalesce(share, 1 / window_size)) AS share
    FROM each_token GROUP BY ALL
),
positions AS (
    SELECT
        run, eval_id, feature, survival, position,
        greatest(sum(share), 0) * sum(times * (times - 1))
            / (examples * examples * (examples - 1)) AS weight
    FROM repeats GROUP BY run, eval_id, feature, survival, position, examples
)
SELECT run, feature, round((sum(weight) - max(weight)) * (1 - survival), 6) AS pattern, eval_id
FROM positions GROUP BY run, eval_id, feature, survival;

CREATE OR REPLACE VIEW features AS
SELECT
    e.run, f.feature, rate, span, survival, x.explanation, safety, x.judge, profile,
    len(activations) AS examples, settings, e.eval_id, detection, d.control AS detection_control
FROM feature_rows f
JOIN evaluations e ON e.eval_id = f.key
LEFT JOIN explanations x ON x.eval_id = f.key AND x.feature = f.feature AND latest
LEFT JOIN detections d ON d.eval_id = f.key AND d.feature = f.feature
    AND d.explanation = x.explanation AND d.judge = x.judge
WHERE NOT superseded;
