-- A protocol goes by contents, so its inputs may have had several names and places. All its
-- evaluations show the names last recorded, and each run or control stands in it once.
CREATE OR REPLACE VIEW evaluations AS
SELECT
    e.key AS eval_id,
    e.facts ->> 'suite' AS suite,
    r.run,
    c.cache,
    first_value(coalesce(e.facts ->> 'model', c.model)) OVER named AS model,
    (e.facts ->> 'layer')::INTEGER AS layer,
    first_value(e.facts ->> 'data') OVER named AS data,
    first_value(e.facts ->> 'judge') OVER named AS judge,
    first_value(e.facts ->> 'settings') OVER named AS settings,
    e.facts ->> 'protocol' AS protocol,
    e.status = 'done' AND e.asked < greatest(
        max(e.asked) FILTER (e.status = 'done') OVER (PARTITION BY e.facts ->> 'question'),
        max(e.asked) FILTER (e.status = 'done') OVER (
            PARTITION BY e.facts ->> 'protocol', e.facts ->> 'run', e.facts ->> 'cache',
                e.facts ->> 'layer', e.facts ->> 'control'
        )
    ) AS superseded,
    e.status, e.error, e.config, e.seconds, e.device, e.version, e.created_at, r.run_id
FROM work e
LEFT JOIN runs r ON r.run_id = (e.facts ->> 'run')
LEFT JOIN caches c ON c.cache_id = (e.facts ->> 'cache')
WHERE e.kind = 'evaluation'
WINDOW named AS (PARTITION BY e.facts ->> 'protocol' ORDER BY e.created_at DESC, e.key);
