-- What each suite declares about its scores, as `Description.to_json` writes it.
CREATE TABLE descriptions (
    suite VARCHAR NOT NULL,
    stage VARCHAR NOT NULL,
    description JSON NOT NULL,
    PRIMARY KEY (suite, stage)
);

-- Until now a run's options stood only in its variant: ARCH NAME=VALUE ... method=N cache=KEY.
UPDATE work
SET facts = json_merge_patch(facts, json_object('options', map_from_entries([
    (split_part(word, '=', 1), word[strpos(word, '=') + 1:])
    FOR word IN string_split(facts ->> 'variant', ' ')[2:-3]
])))
WHERE kind = 'run';

-- The runs of a variant differ only in their seed. An `external` dictionary was trained elsewhere,
-- so it is a variant by itself, and its label is its run's name.
CREATE VIEW variants AS
SELECT
    facts ->> 'variant' AS variant,
    facts ->> 'arch' AS arch,
    arch IN ('imported', 'wrapped') AS external,
    if(external, name, arch) AS label,
    map_from_entries([
        entry FOR entry IN map_entries((facts -> 'options')::MAP(VARCHAR, VARCHAR))
        IF NOT (external AND entry.key = 'source')
    ]) AS options,
    regexp_extract(variant, ' method=(\S+) cache=\S+$', 1) AS method,
    facts ->> 'cache' AS cache_id
FROM work
WHERE kind = 'run'
QUALIFY row_number() OVER (PARTITION BY facts ->> 'variant' ORDER BY asked DESC) = 1;
