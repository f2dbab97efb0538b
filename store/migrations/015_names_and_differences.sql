-- `dead_fraction` is the share of latents that fire on no held-out window.
CREATE OR REPLACE VIEW runs AS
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
    r.error, r.config, r.seconds, r.device, r.version, r.created_at, r.key AS run_id,
    coalesce(
        (r.facts ->> 'k_win')::INTEGER,
        (r.config ->> '$.dictionary.k_win')::INTEGER,
        k_pos * window_size * (r.config ->> '$.dictionary.n_layers')::INTEGER
    ) AS k_win,
    (r.facts ->> 'dead_fraction')::DOUBLE AS dead_fraction
FROM work r
JOIN caches c ON c.cache_id = (r.facts ->> 'cache')
WHERE r.kind = 'run';

-- `sd` is the standard deviation over seeds.
CREATE OR REPLACE VIEW summary AS
SELECT
    * EXCLUDE (run, seed, eval_id, value),
    avg(value) AS mean, min(value) AS low, max(value) AS high, count(value) AS seeds,
    stddev_samp(if(isfinite(value), value, NULL)) AS sd
FROM leaderboard
GROUP BY ALL;

-- The one name of each variant in every table and figure. It has the window, and those settings,
-- `named_by`, that it takes to tell apart the variants of one architecture on one cache. A variant
-- whose only run the user named starts with that name.
CREATE VIEW dictionaries AS
WITH about AS (
    SELECT
        facts ->> 'variant' AS variant,
        bool_or(status IN ('done', 'removed')) AS finished,
        if(count(*) = 1, any_value(name) FILTER (name NOT IN (default_name, facts ->> 'arch')), NULL)
            AS given
    FROM work WHERE kind = 'run'
    GROUP BY ALL
),
settings AS (
    SELECT
        variant, cache_id, arch, finished, setting,
        setting || '=' || if(setting = 'method', method, options[setting]) AS word,
        coalesce(
            MAP {
                'window': '1', 'layer': '2', 'k_pos': '3', 'k_win': '3', 'preset': '4',
                'd_sae': '5', 'steps': '6'
            }[setting],
            setting
        ) AS place,
        bit_xor(hash(word)) OVER (PARTITION BY variant ORDER BY place) AS so_far
    FROM variants JOIN about USING (variant)
    JOIN (
        SELECT DISTINCT cache_id, arch, unnest(list_append(map_keys(options), 'method')) AS setting
        FROM variants WHERE NOT external
    ) USING (cache_id, arch)
),
-- A setting is needed if it tells more finished variants apart than those before it do.
needed AS (
    FROM (
        SELECT cache_id, arch, place, count(DISTINCT so_far) FILTER (finished) AS told_apart
        FROM settings GROUP BY ALL
    )
    QUALIFY place = '1'
        OR told_apart > lag(told_apart, 1, 1) OVER (PARTITION BY cache_id, arch ORDER BY place)
),
words AS (
    SELECT
        variant, string_agg(word, ' ' ORDER BY place) AS words,
        list(setting ORDER BY place, setting) AS named_by
    FROM settings JOIN needed USING (cache_id, arch, place)
    GROUP BY variant
)
SELECT
    variant,
    CASE
        WHEN external AND label IN (SELECT arch FROM variants) THEN label || ' (' || arch || ')'
        WHEN external THEN label
        WHEN given IS NULL THEN concat_ws(' ', arch, words)
        ELSE given || ' (' || concat_ws(' ', arch, words) || ')'
    END AS name,
    coalesce(named_by, []) AS named_by
FROM variants JOIN about USING (variant) LEFT JOIN words USING (variant);

-- `rival` says what `against` does, with the rival's name from `dictionaries`.
ALTER TABLE verdict_rows ADD COLUMN rival_variant VARCHAR;
ALTER TABLE verdict_rows ADD COLUMN rival_control VARCHAR;

CREATE OR REPLACE VIEW verdicts AS
SELECT
    suite, data, task, arch, v.variant, answer, against, difference, low, high, metric, budget,
    seeds, seeds < 3 AS few_seeds, order_matters, advice, smoke, e.model, e.layer, e.cache,
    settings, v.protocol, rival_variant,
    if(d.name IS NULL, against, concat_ws(', ', d.name, rival_control)) AS rival
FROM verdict_rows v
JOIN verdict_sources USING (protocol, sources)
JOIN evaluations e USING (eval_id)
JOIN runs USING (run_id)
LEFT JOIN dictionaries d ON d.variant = rival_variant;

-- Where a leaderboard has no verdicts: each variant's difference from the TopK SAE, and from a
-- random direction. These rows are derived, and `tempbench report` makes them.
CREATE TABLE difference_rows (
    protocol VARCHAR NOT NULL,
    sources VARCHAR NOT NULL,
    suite VARCHAR NOT NULL,
    cache VARCHAR,
    layer INTEGER,
    position INTEGER NOT NULL,
    metric VARCHAR NOT NULL,
    budget INTEGER,
    variant VARCHAR NOT NULL,
    rival VARCHAR NOT NULL,
    rival_variant VARCHAR,
    difference DOUBLE,
    low DOUBLE,
    high DOUBLE,
    answer VARCHAR NOT NULL,
    seeds INTEGER NOT NULL
);

CREATE VIEW difference_sources AS
SELECT protocol, md5(string_agg(eval_id, '' ORDER BY eval_id)) AS sources
FROM evaluations
WHERE status = 'done' AND NOT superseded
GROUP BY protocol;

CREATE VIEW differences AS
SELECT * EXCLUDE (sources) FROM difference_rows JOIN difference_sources USING (protocol, sources);
