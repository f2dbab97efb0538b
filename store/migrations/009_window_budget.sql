-- `k_win` is the budget of a whole window, for every run. `k_pos` is NULL where `k_win` set it.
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
        (r.config ->> '$.dictionary.k_win')::INTEGER,
        k_pos * window_size * (r.config ->> '$.dictionary.n_layers')::INTEGER
    ) AS k_win
FROM work r
JOIN caches c ON c.cache_id = (r.facts ->> 'cache')
WHERE r.kind = 'run';
