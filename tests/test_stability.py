"""Seed stability, on atoms that are built by hand."""

import math

import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch.nn.functional import cosine_similarity, pad

from tempbench.dictionaries.portable import PortableConfig, portable
from tempbench.evals import core
from tempbench.metrics import stability
from tempbench.metrics.stability import matched_share

AXES = torch.eye(6)
NOTHING = torch.zeros(6)


def atoms(*slots):
    return torch.stack([torch.stack(own) for own in slots])


def at_angles(*degrees):
    angles = torch.tensor(degrees).deg2rad()
    return torch.stack([angles.cos(), angles.sin()], 1)[:, None]


def test_order_and_scale_do_not_matter_but_sign_does():
    ours = AXES[:4, None]
    assert matched_share(ours, 3 * ours[[2, 0, 3, 1]]) == 1
    assert matched_share(ours, -ours) == 0
    assert matched_share(ours, AXES[3:, None]) == 0.25


def test_the_threshold_is_a_cosine_of_seven_tenths():
    assert matched_share(at_angles(0.0), at_angles(45.4)) == 1
    assert matched_share(at_angles(0.0), at_angles(45.8)) == 0


def test_an_atom_may_shift_but_not_turn_round_or_lose_most_of_itself():
    a, b, c = AXES[:3]
    early, late = atoms([a, b, NOTHING]), atoms([NOTHING, a, b])
    assert matched_share(early, late) == matched_share(late, early) == 1
    assert matched_share(early, atoms([b, a, NOTHING])) == 0
    assert matched_share(atoms([a, b, c]), atoms([c, NOTHING, NOTHING])) == 0


def test_an_atom_is_matched_once_and_the_matching_is_the_largest():
    copies = AXES[[0, 0, 0, 1], None]
    assert matched_share(copies, AXES[:2, None]) == 0.5
    assert matched_share(AXES[:2, None], copies) == 1
    # Taking the closest pair first, 0° with 10°, would leave 50° with no partner.
    assert matched_share(at_angles(0.0, 50.0), at_angles(10.0, -40.0)) == 1


def test_chunks_agree_with_a_dense_assignment(monkeypatch):
    monkeypatch.setattr(stability, "CHUNK_ATOMS", 7)
    generator = torch.Generator().manual_seed(0)
    ours, theirs = (torch.randn(n, 3, 4, generator=generator) for n in (40, 30))
    padded = pad(ours, (0, 0, 2, 2)).flatten(1)[:, None]
    shifted = [pad(theirs, (0, 0, n, 4 - n)).flatten(1) for n in range(5)]
    alike = torch.stack([cosine_similarity(padded, own, -1) for own in shifted]).amax(0) >= 0.7
    expected = int(alike[linear_sum_assignment(alike, maximize=True)].sum())
    assert 0 < expected < 30
    assert matched_share(ours, theirs) == expected / 40


def dictionary(slabs, dead=(), **shape):
    """Every latent fires on every window, but for the `dead`."""
    count, weights = len(slabs), slabs.flatten(1)
    config = PortableConfig(
        d_in=6, d_sae=count, k_win=1, selection="threshold", subtract_bias=False, **shape
    )
    bias = torch.tensor([-1.0 if latent in dead else 1.0 for latent in range(count)])
    return portable(config, W_enc=0 * weights, W_dec=weights, b_enc=bias, b_dec=0 * weights[0])


def test_dead_atoms_count_on_neither_side_and_seeds_are_averaged():
    x, slabs = torch.ones(3, 5, 6), AXES[:4, None]
    ours, whole = dictionary(slabs, dead=[2, 3]), dictionary(slabs)
    assert core.across_seeds(ours, [dictionary(slabs[:2])], x) == {"stability": 1}
    others = iter([whole, dictionary(slabs, dead=[0]), dictionary(slabs, dead=range(4))])
    assert core.SUITE.across_seeds(ours, others, x) == {"stability": 0.5}
    assert core.across_seeds(ours, [], x) == {}
    assert math.isnan(core.across_seeds(dictionary(slabs, dead=range(4)), [whole], x)["stability"])


@pytest.mark.parametrize(("shape", "expected"), [({"window": 2}, 1), ({"n_layers": 2}, 0)])
def test_positions_shift_and_layers_do_not(shape, expected):
    first, second = (
        dictionary(atoms(slots), layer=1, **shape)
        for slots in ([AXES[0], NOTHING], [NOTHING, AXES[0]])
    )
    x = torch.ones(3, 5, 6 * first.config.n_layers)
    assert core.across_seeds(first, [second], x) == {"stability": expected}
