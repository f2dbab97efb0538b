-- Work that ran its language model before adapters and attention were checked.
CREATE TABLE unchecked_work (key VARCHAR NOT NULL);
INSERT INTO unchecked_work SELECT key FROM work WHERE (facts ->> '$.source.revision') IS NOT NULL;

-- The rows that described a run before it was trained again to other weights.
CREATE TABLE former_results (
    run VARCHAR NOT NULL,
    table_name VARCHAR NOT NULL,
    content JSON NOT NULL
);
