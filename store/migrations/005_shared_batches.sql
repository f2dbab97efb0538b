-- Processes store a round's batches in any order, so each row says how the round is cut.
ALTER TABLE generation_rows ADD COLUMN IF NOT EXISTS batch_size BIGINT;

UPDATE generation_rows g
SET batch_size = (SELECT count(*) FROM generation_rows WHERE key = g.key AND batch = 0);
