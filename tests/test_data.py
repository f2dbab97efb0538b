"""The reader behind every `--data`."""

import pyarrow
import pyarrow.parquet
import pytest

from stages.data import files, open_data
from tempbench import InputError

ROWS = [("one, two; café", "a"), ('say "hi"\nthere', "b")]
CSV = 'text,label\n"one, two; café",a\n"say ""hi""\nthere",b\n'
JSONL = '{"text": "one, two; café", "label": "a"}\n{"text": "say \\"hi\\"\\nthere", "label": "b"}\n'


def read(path, content=None, columns=("text", "label")):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [tuple(map(r.text, columns)) for r in open_data(str(path)).records(columns)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", CSV.replace('",', '";').replace("text,label", "Text ;LABEL")),
        ("a.tsv", CSV.replace('",', '"\t').replace("text,", "text\t")),
        ("a.csv", "My text,\n,\n\n" + CSV + ",\n\n"),
        ("a.csv", "sep=,\n" + CSV.replace('",', '", ').replace("text,", "text, ")),
        ("a.csv", CSV.replace(",a\n", ",a,,\ntext,label\n").rstrip()),
        ("a.jsonl", JSONL),
        ("a.jsonl", "\ufeff\r\n" + JSONL.replace('"text"', '"Text"').replace("\n", "\r\n\r\n")),
    ],
)
def test_files_as_people_save_them_read_as_the_clean_one(tmp_path, name, content):
    assert read(tmp_path / name, content) == ROWS


def test_parquet_text_and_one_column(tmp_path):
    table = pyarrow.table(list(zip(*ROWS, strict=True)), ["Text", "label"])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == ROWS
    assert read(tmp_path / "a.txt", "a, b\r\n\r\nc\r\n", ["text"]) == [("a, b",), ("c",)]
    assert read(tmp_path / "a.csv", 'text\na; b\n"c, d"\n', ["text"]) == [("a; b",), ("c, d",)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "is empty"),
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "is empty"),
        ("a.jsonl", JSONL + '{"text": "cut', "line 3 is not valid JSON"),
        ("a.jsonl", JSONL + "[1]", "line 3 is not a JSON object"),
        ("a.jsonl", "[" * 100_000, "line 1 is not valid JSON"),
        ("a.jsonl", JSONL + '{"text": "x"}', "line 3 has no column label; its columns are: text"),
        ("a.jsonl", '{"text": {"en": "x"}, "label": 1}', "holds a dict"),
        ("a.csv", "Title\nbody;kind\nx;y\n", "no column text; its columns are: body, kind"),
        ("a.csv", "TEXT,Text,label\nx,y,z\n", "2 columns named text"),
        ("a.csv", CSV + "one, two,c\n", "line 5 has 3 cells"),
        ("a.csv", CSV + '"open,c\nmore,d\n', "line 5 is broken"),
        ("a.csv", CSV.encode("latin-1"), "not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.parquet", CSV, "not a readable Parquet"),
        ("a.xlsx", "", "ends in one of"),
        ("absent.csv", None, "no file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as error:
        read(tmp_path / name, content)
    assert name in str(error.value)


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE", 50)
    with pytest.raises(InputError, match="line 2 is longer than the limit"):
        read(tmp_path / "a.txt", "short\n" + "x" * 51, ["text"])


def test_the_interpreter_supplies_enough_text_for_the_demo():
    rows = read("python-docs")
    assert len(set(rows)) == len(rows) > 1500
    assert len({label for _, label in rows[:200]}) == 6


def test_the_public_corpus_reads_whole(real_data):
    assert len(read(real_data / "corpus.jsonl", columns=["text"])) == 3600
