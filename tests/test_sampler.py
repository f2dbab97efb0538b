"""What a training sample can hold."""

import numpy as np
import pytest
import tiny
import torch

from tempbench.activations.sampler import Sampler


def tagged(folder, seed):
    """Each activation is (100, sequence, position); some are outliers, and some are BOS."""
    rng = np.random.default_rng(seed)
    sequences, ids, usable = [], [], set()
    for row, length in enumerate(rng.integers(1, 14, 12)):
        kinds = rng.choice(["plain", "outlier", "bos"], length, p=[0.86, 0.07, 0.07])
        tags = [[1e4 if k == "outlier" else 100.0, row, t] for t, k in enumerate(kinds)]
        sequences.append(torch.tensor(tags))
        ids.append(torch.tensor(kinds != "bos"))
        usable |= {(row, t, kind) for t, kind in enumerate(kinds)}
    return tiny.write_activations(folder, sequences, (2, 7), ids, bos_id=0), usable


@pytest.mark.parametrize("seed", range(12))
def test_windows_are_exactly_the_allowed_ones(tmp_path, seed):
    cache, tokens = tagged(tmp_path, seed)
    length, skip, held_out = seed % 3 + 1, seed % 2 == 0, seed == 3
    kinds = ["plain"] if skip else ["plain", "outlier"]
    good = {(r, t) for r, t, kind in tokens if kind in kinds and (r in (2, 7)) == held_out}
    allowed = {w for r, t in good if set(w := tuple((r, t + i) for i in range(length))) <= good}
    sampler = Sampler(cache, length, held_out, skip)
    x = sampler.draw(3000, np.random.default_rng(0)).x
    assert {tuple(map(tuple, window)) for window in x[..., 1:].int().tolist()} == allowed
    assert len(sampler) == len(allowed)
    assert cache.manifest.outliers == [sum(kind == "outlier" for *_, kind in tokens)]


def test_whole_sequences_come_with_their_lengths(tmp_path):
    sequences = [torch.full((n, 2), float(n)) for n in (3, 4, 6, 5)]
    batch = Sampler(tiny.write_activations(tmp_path, sequences), None).draw(
        40, np.random.default_rng(0)
    )
    assert set(batch.lengths.tolist()) == {3, 4, 5, 6}
    assert torch.equal(batch.x[:, 0, 0].long(), batch.mask().sum(1))
    assert batch.tokens() == batch.mask().sum()


def test_every_batch_of_a_sorted_cache_mixes_its_topics(tmp_path):
    sequences = [torch.full((20, 2), 1.0 + row // 10) for row in range(20)]
    sampler = Sampler(tiny.write_activations(tmp_path, sequences), 2)
    for step in range(10):
        assert 1.35 < sampler.draw(256, np.random.default_rng(step)).x.mean() < 1.65


def test_with_a_window_the_samples_hold_each_one_once(tmp_path):
    sizes = (2, 3, 4, 7)
    sequences = [torch.tensor([[9.0, row, t] for t in range(n)]) for row, n in enumerate(sizes)]
    sampler = Sampler(tiny.write_activations(tmp_path, sequences), 5, window=3)
    batch = sampler.draw(300, np.random.default_rng(0))
    found = {
        tuple(map(tuple, x[real, 1:].tolist()))
        for x, real in zip(batch.x, batch.mask(), strict=True)
    }
    assert found == {
        tuple((row, t) for t in range(start, min(start + 5, n)))
        for row, n in enumerate(sizes)
        for start in range(0, n - 2, 3)
    }
    assert (sampler.windows(3, 3), sampler.windows(3, 5)) == (1 + 2 + 5, 5)
