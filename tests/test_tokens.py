"""Token probes and the rivals that they score, against dense oracles and planted labels."""

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.metrics import average_precision_score, roc_auc_score

import tempbench
from tempbench.evals import token_probes, tokens
from tempbench.evals.labelled_tokens import TEST, TRAIN, LabelledTokens
from tempbench.evals.rivals import History
from tempbench.metrics.bootstrap import resampled
from tempbench.metrics.probes import pr_auc, resampled_score, roc_auc
from tempbench.metrics.ridge import Sums, solve_iteratively

D = 8


def identity():
    return tempbench.wrap(torch.relu, d_in=D, d_sae=D, layer=0)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_pools_and_concatenations_equal_a_loop_over_each_tokens_past(form):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(90, 5)) * (rng.random((90, 5)) < 0.3)).astype(np.float32)
    starts = np.repeat([0, 3, 50], [3, 47, 40])
    history = History(form(x), starts)
    for width in (2, 3, 5, 7, 32):
        past = np.array([[x[max(t - i, starts[t])] for i in range(width)] for t in range(90)])
        expected = {
            "mean over": past.mean(1),
            "maximum over": past.max(1),
            "the last": past.reshape(90, -1),
        }
        for kind, rows in expected.items():
            found = sparse.csr_array(history.view(f"{kind} {width}")).toarray()
            np.testing.assert_allclose(found, rows, atol=1e-6)


def test_ridge_probes_equal_scikit_learns():
    rng = np.random.default_rng(0)
    x = (rng.random((400, 30)) * (rng.random((400, 30)) < 0.2)).astype(np.float32)
    x[:, 7] = 3
    y = x[:, :2] + 0.2 * rng.normal(size=(400, 2)) > 0.3
    expected, sums = Ridge(alpha=1).fit(x, y).coef_.T, Sums(products=True)
    for part in np.split(np.arange(400), [10, 250]):
        sums.add(sparse.csr_array(x[part]), y[part])
    np.testing.assert_allclose(sums.solve(), expected, atol=1e-4)
    np.testing.assert_allclose(solve_iteratively(sparse.csr_array(x), y), expected, atol=3e-3)
    varying = [j for j in range(30) if j != 7]
    r = np.abs(np.corrcoef(x[:, varying].T, y[:, 1])[-1, :-1])
    assert sums.ranking(5)[:, 1].tolist() == [varying[j] for j in np.argsort(-r)[:5]]


@pytest.mark.parametrize(("rows", "tolerance"), [(600, 1e-6), (20_000, 2e-3)])
@pytest.mark.parametrize(
    ("metric", "peer"), [(pr_auc, average_precision_score), (roc_auc, roc_auc_score)]
)
def test_binned_draws_equal_weighted_scores(metric, peer, rows, tolerance):
    rng = np.random.default_rng(1)
    labels, groups = rng.random(rows) < 0.2, rng.integers(40, size=rows)
    scores = (rng.normal(size=rows) + labels) * (rng.random(rows) < 0.6)
    counts = resampled(40)[:5]
    expected = [peer(labels, scores, sample_weight=count[groups]) for count in counts]
    assert resampled_score(metric, labels, scores, groups, counts) == pytest.approx(
        expected, abs=tolerance
    )


@pytest.fixture(scope="module")
def planted():
    """Coordinate 0 marks rare tokens. The labels are: now, within the last 8, and 2 tokens ago."""
    x = torch.rand(150, 40, D, generator=torch.Generator().manual_seed(0))
    x[..., 0] = (now := x[..., 0] < 0.06).float()
    past = torch.nn.functional.pad(now, (7, 0)).unfold(1, 8, 1)
    labels = torch.stack([now, past.any(2), past[..., 5]], 2)
    return LabelledTokens(x, labels, ["now", "lately", "two ago"])


def test_each_rival_finds_the_label_that_it_alone_can_see(planted):
    result = tokens.evaluate(identity(), planted, tokens.Config(windows=(3,)))
    chosen = {(c.task, c.control): c.choice for c in result.comparisons}

    def score(task, control):
        return result.value("auc", task=task, budget=1, control=control)

    assert score("now", None) == score("lately", "pooled") == score("two ago", "concat") == 1
    assert chosen["lately", "pooled"] in ("mean over 8", "maximum over 8")
    assert score("two ago", None) < 0.6 and score("two ago", "pooled") < 0.97
    means = {own: result.value("pr_auc", budget=5, control=own) for own in ("pooled", "concat")}
    assert result.value("pr_auc", budget=5, control="best") == pytest.approx(1)
    assert max(means.values()) < 0.95
    [best] = [f for f in result.ranked_features if (f.task, f.rank) == ("now", 1)]
    assert (best.feature, best.auc) == (0, 1)
    raw = tokens.controls(planted, config=tokens.Config(windows=(3,)))
    assert raw.value("auc", task="two ago", control="raw_concat") == 1
    assert raw.value("pr_auc", task="now", control="prior") == pytest.approx(0.06, abs=0.015)


def test_a_window_is_scored_causally_and_shuffling_costs_it_the_order(planted):
    first_slot = tempbench.wrap(lambda x: x[:, :-2].relu(), d_in=D, d_sae=D, layer=0, window=3)
    result = tokens.evaluate(first_slot, planted)
    assert result.value("pr_auc", task="two ago", budget=1) == 1
    assert result.value("pr_auc", task="two ago", budget=1, control="shuffled") < 0.3
    assert result.value("auc", task="now", budget=1) < 0.6
    early = tokens.evaluate(identity(), planted, tokens.Config(offset=2, first_position=3))
    assert early.value("auc", task="two ago", budget=1) == 1
    assert early.value("auc", task="now", budget=1) < 0.6


def test_scores_equal_a_dense_probe_on_the_same_split_and_ignore_the_block_size(
    planted, monkeypatch
):
    blocks = list(planted.split(1, 0).blocks([0]))
    (x, y), (x_test, y_test) = (
        [
            np.vstack(part)
            for part in zip(
                *((b.features, b.labels) for b in blocks if b.side == side), strict=True
            )
        ]
        for side in (TRAIN, TEST)
    )
    assert (len(x), len(x_test)) == (90 * 40, 30 * 40)
    expected = average_precision_score(y_test[:, 1], Ridge(1).fit(x, y[:, 1]).predict(x_test))
    monkeypatch.setattr("tempbench.evals.labelled_tokens.BLOCK_TOKENS", 100)
    monkeypatch.setattr(token_probes, "KEPT_ENTRIES", 0)
    found = tokens.evaluate(identity(), planted).value("pr_auc", task="lately")
    assert found == pytest.approx(expected, abs=1e-4)


def test_no_choice_depends_on_the_test_documents(planted):
    tested = [i for i, (side, *_) in planted.split(1, 0)._sequences.items() if side == TEST]
    other = planted.activations.clone()
    other[tested] = other[tested].flip(1)
    first, second = (
        tokens.evaluate(identity(), LabelledTokens(x, planted.labels, planted.tasks)).comparisons
        for x in (planted.activations, other)
    )
    assert [(c.choice, c.validation) for c in first] == [(c.choice, c.validation) for c in second]
    assert [c.value for c in first] != [c.value for c in second]


def test_labels_and_texts_that_cannot_be_scored_are_named(planted, caplog):
    x, y = planted.activations, planted.labels.clone()
    y[..., 1], y[..., 2] = True, False
    for data, message in [
        (LabelledTokens(x, y[..., 1:], ["a", "b"]), "a is always on; b is never on"),
        (LabelledTokens(x[:9], y[:9], "abc"), "9 documents"),
        (LabelledTokens(x, y, "abc", groups=[0, 1] * 75), "2 documents"),
        (LabelledTokens(x[:, 1:], y, "abc"), "39 positions, but labels for 40"),
    ]:
        with pytest.raises(tempbench.InputError, match=message):
            tokens.evaluate(identity(), data)
    result = tokens.evaluate(identity(), LabelledTokens(x, y, "abc"))
    assert {score.task for score in result.scores} == {"a", None}
