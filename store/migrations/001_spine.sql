-- Every cache, run and evaluation. `key` is a hash of all that decides the result.
CREATE TABLE work (
    key VARCHAR PRIMARY KEY,
    kind VARCHAR NOT NULL,
    name VARCHAR NOT NULL,
    default_name VARCHAR NOT NULL,
    path VARCHAR,
    status VARCHAR NOT NULL,
    error VARCHAR,
    config JSON NOT NULL,
    facts JSON NOT NULL,
    inputs JSON NOT NULL,
    progress BIGINT NOT NULL DEFAULT 0,
    total BIGINT NOT NULL,
    seconds DOUBLE NOT NULL DEFAULT 0,
    version VARCHAR NOT NULL,
    device VARCHAR,
    created_at TIMESTAMP NOT NULL,
    asked BIGINT NOT NULL  -- rises with each request, whatever the machines' clocks say
);

-- Every name that a user has given, so that a second name does not retire the first.
CREATE TABLE names (kind VARCHAR NOT NULL, name VARCHAR NOT NULL, key VARCHAR NOT NULL);

CREATE TABLE curve_points (
    key VARCHAR NOT NULL,
    step BIGINT NOT NULL,
    loss DOUBLE,
    nmse DOUBLE,
    l0 DOUBLE,
    dead BIGINT
);

-- A row with an `item` is one question's or fold's share of a score.
CREATE TABLE scores (
    key VARCHAR NOT NULL,
    task VARCHAR,
    metric VARCHAR NOT NULL,
    budget INTEGER,
    control VARCHAR,
    item VARCHAR,
    value DOUBLE
);

CREATE VIEW caches AS
SELECT
    name AS cache,
    facts ->> 'model' AS model,
    facts ->> 'data' AS data,
    (facts -> 'layers')::INTEGER[] AS layers,
    (facts ->> 'd')::INTEGER AS d,
    (facts ->> 'sequences')::BIGINT AS sequences,
    (facts ->> 'held_out')::BIGINT AS held_out,
    (facts ->> 'tokens')::BIGINT AS tokens,
    (facts -> 'outliers')::BIGINT[] AS outliers,
    status, path, error, config, seconds, device, version, created_at, key AS cache_id
FROM work
WHERE kind = 'cache';

CREATE VIEW runs AS
SELECT
    r.name AS run,
    r.facts ->> 'arch' AS arch,
    c.cache,
    (r.config ->> '$.dictionary.window')::INTEGER AS window_size,
    (r.config ->> '$.dictionary.k_pos')::INTEGER AS k_pos,
    (r.config ->> '$.dictionary.d_sae')::INTEGER AS d_sae,
    (r.config ->> '$.training.seed')::BIGINT AS seed,
    (r.config ->> '$.training.steps')::BIGINT AS steps,
    r.status,
    r.path,
    r.facts ->> 'variant' AS variant,
    (r.facts ->> 'smoke')::BOOLEAN AS smoke,
    c.model,
    (r.config ->> '$.dictionary.layer')::INTEGER AS layer,
    (r.facts ->> 'l0')::DOUBLE AS l0,
    (r.facts ->> 'parameters')::BIGINT AS parameters,
    (r.facts ->> 'tokens_seen')::BIGINT AS tokens_seen,
    r.facts ->> 'precision' AS precision,
    r.error, r.config, r.seconds, r.device, r.version, r.created_at, r.key AS run_id
FROM work r
JOIN caches c ON c.cache_id = (r.facts ->> 'cache')
WHERE r.kind = 'run';

CREATE VIEW curves AS
SELECT run, arch, variant, seed, step, loss, nmse, p.l0, dead
FROM curve_points p
JOIN runs ON run_id = p.key;

-- Evaluations share a `question` when only the data's contents or the method's version set them
-- apart. The one last asked for supersedes the rest. Those that share a `protocol` are comparable.
CREATE VIEW evaluations AS
SELECT
    e.key AS eval_id,
    e.facts ->> 'suite' AS suite,
    r.run,
    c.cache,
    coalesce(e.facts ->> 'model', c.model) AS model,
    (e.facts ->> 'layer')::INTEGER AS layer,
    e.facts ->> 'data' AS data,
    e.facts ->> 'judge' AS judge,
    e.facts ->> 'settings' AS settings,
    e.facts ->> 'protocol' AS protocol,
    e.status = 'done' AND e.asked < max(e.asked) FILTER (e.status = 'done')
        OVER (PARTITION BY e.facts ->> 'question') AS superseded,
    e.status, e.error, e.config, e.seconds, e.device, e.version, e.created_at, r.run_id
FROM work e
LEFT JOIN runs r ON r.run_id = (e.facts ->> 'run')
LEFT JOIN caches c ON c.cache_id = (e.facts ->> 'cache')
WHERE e.kind = 'evaluation';

CREATE VIEW item_scores AS
SELECT
    r.run, arch, e.cache, window_size, k_pos, d_sae, seed, steps, variant, smoke, e.model, e.layer,
    eval_id, suite, data, judge, task, metric, budget, control, value, settings, protocol, item
FROM scores s
JOIN evaluations e ON eval_id = s.key
LEFT JOIN runs r USING (run_id)
WHERE e.status = 'done' AND NOT superseded;

CREATE VIEW leaderboard AS
SELECT * EXCLUDE (item) FROM item_scores WHERE item IS NULL;

-- The leaderboard over seeds, and over nothing else.
CREATE VIEW summary AS
SELECT
    * EXCLUDE (run, seed, eval_id, value),
    avg(value) AS mean, min(value) AS low, max(value) AS high, count(value) AS seeds
FROM leaderboard
GROUP BY ALL;
