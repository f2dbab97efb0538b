"""Each mistake gets one message with its cause, and leaves the store as it was."""

import shutil
from types import SimpleNamespace

import httpx2
import pytest
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from tempbench.lm import source


def test_mistakes_in_cache(cached, models, corpus, tmp_path):
    broken, empty, short = (tmp_path / f"{name}.jsonl" for name in ("broken", "empty", "short"))
    broken.write_text(corpus.read_text() + "{oops\n")
    empty.touch()
    short.write_text('{"text": "hi"}\n')
    for options, message in [
        ("--layer 5", "layers 0 to 4"),
        ("--layer 3-1", "a layer or a range"),
        ("--layer -1", "a layer or a range"),
        ("", "layer is needed"),
        ("--layer 1 --context 513", "at most 512"),
        ("--layer 1 --text-column body", "no column body; its columns are: text"),
        (f"--layer 1 --data {broken}", "line 61"),
        (f"--layer 1 --data {empty}", "is empty"),
        (f"--layer 1 --data {short}", "0 different documents"),
        ("--layer 1 --data finweb", "Did you mean fineweb?"),
        ("--layer 1 --set chunk=true", "Did you mean chunks?"),
        ("--layer 1 --set dtype=int8", "'float16'"),
        ("--layer 1 --name tiny", "other settings"),
        (f"--layer 1 --adapter {tmp_path}", "holds no adapter"),
    ]:
        assert message in cached.refused("cache", models(), "--data", corpus, *options.split())
    bare = shutil.copytree(models(), tmp_path / "bare", ignore=shutil.ignore_patterns("token*"))
    assert "tokenizer" in cached.refused("cache", bare, "--data", corpus, "--layer", 1)


@pytest.mark.parametrize(
    ("kind", "message"), [(GatedRepoError, "is gated"), (RepositoryNotFoundError, "Cannot find")]
)
def test_a_gated_or_unknown_model(cli, corpus, monkeypatch, kind, message):
    def refuse(*_):
        raise kind("refused", response=httpx2.Response(401, request=httpx2.Request("GET", "/")))

    monkeypatch.setattr(source, "hf_hub_download", refuse)
    said = cli.refused("cache", "gemma-2-2b-it", "--layer", 13, "--data", corpus)
    assert message in said and "google/gemma-2-2b-it" in said and "hf auth login" in said
    assert not cli.store.exists()


def test_mistakes_in_train_and_eval(cached):
    for command, message in [
        ("train txc", "no architecture txc"),
        ("train txc-base --k-pos 30", "budget of 150 active latents"),
        ("train txc-base --k-pos 1 --window 32", "Lower --window"),
        ("train topk --window 5", "topk always has window=1"),
        ("train topk --layer 7", "the cache holds [0, 1, 2, 3, 4]"),
        ("train mlc --layer 1", "needs layers -1 to 3"),
        ("train txc-pro --k-pos 1 --window 3", "t_sample=3"),
        ("train txc-pro --k-pos 1 --set groups=0.5", "groups must rise"),
        ("train tfa --d-sae 30", "multiple of 4"),
        ("train topk --set warmup=5", "Did you mean warmup_steps?"),
        ("train topk --set shifts=1", "no setting shifts"),
        ("train topk --set steps", "KEY=VALUE"),
        ("train topk --steps 5 --set steps=6", "given twice"),
        ("train topk --steps 1,500", "one number or a list"),
        ("train topk --batch-size 1,024", "Write 1024"),
        ("train topk --d-sae 131,072", "Write 131072"),
        ("train topk --d-sae 262,144", "Write 262144"),
        ("train topk --d-sae 16,384,32,768", "each number without commas"),
        ("train topk --k-pos 1,000", "Write 1000"),
        ("train topk --k-pos 0", "above 0"),
        ("train topk --k-pos 2.5", "k_pos cannot be"),
        ("train topk --lr nan", "above 0"),
        ("train topk --cache tinny", "Did you mean tiny?"),
        ("train topk --seed 1,2 --name x", "one run"),
        ("train topk --d-sae 1e12", "of memory"),
        ("eval cor", "Did you mean core?"),
        ("eval core", "no finished run"),
    ]:
        assert message in cached.refused(*command.split()), command


def test_too_little_disk(cached, models, corpus, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "of disk" in cached.refused("cache", models(), "--data", corpus, "--layer", 1)
    assert "of disk" in cached.refused("cache", "denoising")
    assert "of disk" in cached.refused("train", "topk")


def test_a_damaged_shard_is_named_and_can_be_made_again(cached, models, corpus):
    shard = next((cached.folder("caches", "tiny") / "layer-2").iterdir())
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-100])
    assert str(shard) in cached.refused("train", "topk")
    shard.unlink()
    options = "--layer 0-4 --context 32 --set held_out=0.2"
    cached("cache", models(), "--data", corpus, *options.split())
    assert shard.read_bytes() == whole


def test_reading_a_store_that_is_not_there_makes_none(cli):
    assert "nothing in" in cli("status").err
    assert "no scores" in cli("report").err
    assert "no store" in cli.refused("report", "--sql", "FROM runs")
    assert "no cache" in cli.refused("train", "topk")
    assert not cli.store.exists()
