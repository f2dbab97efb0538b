-- A character of several tokens is the text of the last one, and the others have none. So a focus
-- goes on to the next token with text or, if the sequence was cut before it, ends in U+FFFD.
CREATE OR REPLACE VIEW feature_windows AS
WITH windows AS (
    SELECT
        e.run, feature, rank, activation, sequence, start, eval_id, tokens,
        start + window_size - 1
            + list_position([t <> '' FOR t IN tokens[start + window_size:]], true) AS stop
    FROM (
        SELECT
            key, feature, generate_subscripts(starts, 1) AS rank, unnest(activations) AS activation,
            unnest(sequences) AS sequence, unnest(starts) AS start
        FROM feature_rows
    )
    JOIN feature_texts USING (key, sequence)
    JOIN evaluations e ON eval_id = key
    JOIN runs USING (run_id)
    WHERE NOT superseded
)
SELECT
    run, feature, rank, activation,
    array_to_string(tokens[greatest(start - 9, 1):start], '') AS before,
    array_to_string(tokens[start + 1:coalesce(stop, len(tokens))], '')
        || if(stop IS NULL, chr(65533), '') AS focus,
    array_to_string(tokens[coalesce(stop, len(tokens)) + 1:coalesce(stop, len(tokens)) + 10], '')
        AS after,
    sequence, start, eval_id
FROM windows
