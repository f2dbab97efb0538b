-- Release 0.1.0 read 2 from "COUNT: 2 - 3", and overlooked a later "COUNT: three". A reply keeps
-- its label only if each `name:` in it is followed by the recorded value and nothing more. The
-- others are read again, at no cost, by the next command that needs them and so has their rubric.
UPDATE judge_replies
SET status = 'unread', label = NULL, answers = NULL
WHERE status = 'ok' AND list_bool_or([
    len(regexp_extract_all(
        raw_response, '(?i)\b' || regexp_escape(entry.key) || '["''*\s]*[:=]'
    )) != len(regexp_extract_all(
        raw_response,
        '(?i)\b' || regexp_escape(entry.key) || '["''*\s]*[:=]["''*\s]*'
            || regexp_escape(entry.value) || '["''*. \r]*(\n|$|\}|,\s*"\w+"\s*:)'
    ))
    FOR entry IN map_entries(answers::MAP(VARCHAR, VARCHAR))
    IF entry.key != 'sentences'
]);
