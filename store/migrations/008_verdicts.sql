-- The headline score of a run or control, with its validation score and its bootstrap draws.
-- `choice` is what the validation split chose for a rival, such as "mean over 32".
CREATE TABLE comparisons (
    key VARCHAR NOT NULL,
    task VARCHAR,
    control VARCHAR,
    metric VARCHAR NOT NULL,
    budget INTEGER,
    value DOUBLE,
    validation DOUBLE,
    unit VARCHAR NOT NULL,
    units INTEGER NOT NULL,
    draws DOUBLE[] NOT NULL,
    choice VARCHAR
);

CREATE VIEW headline_scores AS
SELECT
    e.run, arch, variant, seed, suite, e.cache, e.model, e.layer, data, settings, task, control,
    choice, metric, budget, value, validation, unit, units, protocol, eval_id
FROM comparisons c
JOIN evaluations e ON eval_id = c.key
LEFT JOIN runs USING (run_id)
WHERE e.status = 'done' AND NOT superseded;

-- The evaluations that each protocol's verdicts have to be made from, as one hash.
CREATE VIEW verdict_sources AS
SELECT protocol, md5(string_agg(DISTINCT eval_id, '' ORDER BY eval_id)) AS sources
FROM headline_scores
GROUP BY protocol;

-- Derived from `comparisons`, and made again whenever those change.
CREATE TABLE verdict_rows (
    protocol VARCHAR NOT NULL,
    sources VARCHAR NOT NULL,
    eval_id VARCHAR NOT NULL,
    variant VARCHAR,
    task VARCHAR,
    answer VARCHAR NOT NULL,
    against VARCHAR,
    difference DOUBLE,
    low DOUBLE,
    high DOUBLE,
    metric VARCHAR NOT NULL,
    budget INTEGER,
    seeds INTEGER NOT NULL,
    order_matters BOOLEAN,
    advice VARCHAR
);

CREATE VIEW verdicts AS
SELECT
    suite, data, task, arch, v.variant, answer, against, difference, low, high, metric, budget,
    seeds, seeds < 3 AS few_seeds, order_matters, advice, smoke, e.model, e.layer, e.cache,
    settings, v.protocol
FROM verdict_rows v
JOIN verdict_sources USING (protocol, sources)
JOIN evaluations e USING (eval_id)
JOIN runs USING (run_id);

CREATE OR REPLACE VIEW probe_features AS
SELECT
    run, task, feature, rank, sign(delta)::INTEGER AS sign, auc, delta, data, settings, eval_id,
    suite
FROM ranked_features
JOIN evaluations ON eval_id = key
WHERE auc IS NOT NULL AND status = 'done' AND NOT superseded;
