"""Each suite on plain tensors, with no store, on dictionaries whose scores are known."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import tempbench
from tempbench.evals import (
    backtracking,
    core,
    coupling,
    denoising,
    features,
    misalignment,
    preference,
    probing,
)
from tempbench.evals.suite import Corpus
from tempbench.synthetic import Chains
from tempbench.synthetic.processes import sample_process

D = 6


@pytest.fixture
def identity():
    """Latent j is coordinate j, where that is above zero."""
    torch.manual_seed(0)
    return tempbench.wrap(torch.relu, decode=lambda z: z, d_in=D, d_sae=D, layer=4)


def test_core_and_features(identity):
    x = torch.randn(20, 10, D)
    result, flat = core.evaluate(identity, x), x.flatten(0, 1)
    fvu = flat.clamp(max=0).square().sum() / (flat - flat.mean(0)).square().sum()
    assert result.value("fvu") == pytest.approx(fvu.item())
    assert result.value("l0") == pytest.approx((flat > 0).sum().item() / len(flat))
    first = features.evaluate(identity, x).feature_rows[0]
    assert first.rate == pytest.approx((flat[:, 0] > 0).float().mean().item())
    assert first.activations[0] == flat[:, 0].max()
    with pytest.raises(tempbench.InputError, match="no such score"):
        result.value("kl")


def test_the_synthetic_suites():
    chains = Chains(np.eye(D, dtype=bool), pi=0.5, rho=0.7, p_A=0, p_B=1)
    cache, truth = sample_process(chains, d=8, sequences=5, held_out_sequences=50)
    atoms = truth.directions.float()
    oracle = tempbench.wrap(lambda x: x @ atoms.T, decoder=atoms, d_in=8, d_sae=D, layer=0)
    data = Corpus(torch.stack([row.x for row in cache.rows(held_out=True)]), truth=truth)
    assert coupling.evaluate(oracle, data).value("eauc") == pytest.approx(0.99, abs=1e-3)
    # A magnitude of 1 ± 0.15, on half the time: the state has 0.25 of a variance of 0.25 + 0.15²/2.
    assert denoising.evaluate(oracle, data).value("r2_global") == pytest.approx(0.957, abs=0.01)
    assert denoising.controls(data).value("r2_global", control="bayes") == pytest.approx(
        1, abs=1e-3
    )


def test_probing(identity):
    labels = torch.arange(90) % 3
    x = torch.rand(90, 40, D) + torch.eye(D)[labels][:, None]
    x[:, :8] = 100 * torch.rand(90, 8, D)  # before the last 32 positions
    result = probing.evaluate(identity, probing.LabelledTexts(x, labels))
    assert result.value("auc", budget=1) == 1
    assert [(f.task, f.feature) for f in result.ranked_features if f.rank == 1] == [
        (str(j), j) for j in range(3)
    ]
    with pytest.raises(tempbench.InputError, match="89 sequences, but labels for 90"):
        probing.evaluate(identity, probing.LabelledTexts(x[1:], labels))


def test_preference(identity):
    x = [torch.rand(int(n), D) for n in torch.randint(6, 12, (40,))]
    for number, own in enumerate(x):
        own[:3, 1] += 9 * (number % 2)  # in the prompt, where it must not count
        own[3:, 2] += number % 2
    [best, *_] = preference.evaluate(identity, preference.Pairs(x, [3] * 40)).ranked_features
    means = [torch.cat([own[3:, 2] for own in x[side::2]]).mean() for side in (0, 1)]
    assert (best.feature, best.delta) == (2, pytest.approx((means[1] - means[0]).item(), abs=1e-5))


def test_the_detections(identity):
    x, groups = torch.rand(40, 20, D), torch.arange(40) // 4
    x[::2, 9, 3] += 5
    flags = [i % 2 == 0 for i in range(40)]
    answers = misalignment.Answers(x, flags, groups.tolist())
    assert misalignment.evaluate(identity, answers).value("pr_auc", budget=1) == 1
    assert misalignment.controls(answers).value("pr_auc", budget=1, control="prior") == 0.5
    labels = [[flag] for flag in flags]
    at, after = (backtracking.Traces(x, [[end]] * 40, labels, groups.tolist()) for end in (10, 12))
    assert backtracking.evaluate(identity, at).value("roc_auc", budget=1) == 1
    later = backtracking.evaluate(identity, after)
    assert later.value("roc_auc", budget=1) < 0.8
    assert later.value("roc_auc", budget=1, control="pooled") == 1


@pytest.mark.slow
def test_the_library_trains_and_scores_where_only_torch_and_its_kin_are_installed():
    script = """
import sys
sys.modules.update(dict.fromkeys("duckdb pydantic anthropic datasets numba stages".split()))
import torch, tempbench
from tempbench.evals import core, probing
x = torch.randn(9, 9, 4)
print(core.evaluate(tempbench.train("topk", x, k_pos=2, steps=2), x).value("l0"))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert float(done.stdout or "nan") == pytest.approx(2, abs=0.1), done.stderr
