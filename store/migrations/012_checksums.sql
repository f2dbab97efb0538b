-- The CRC-32 of each file in the work's folder, by its path there. Earlier work gets them when it
-- is next read.
ALTER TABLE work ADD COLUMN checksums JSON;
