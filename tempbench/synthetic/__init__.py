"""Activations with known temporal features (section 4 of the paper)."""

from tempbench.synthetic.benches import read_truth
from tempbench.synthetic.chains import Chains
from tempbench.synthetic.hmm import HMM
from tempbench.synthetic.processes import (
    Process,
    Truth,
    activations,
    orthonormal_directions,
    sample_process,
    write_truth,
)

__all__ = [
    "HMM",
    "Chains",
    "Process",
    "Truth",
    "activations",
    "orthonormal_directions",
    "read_truth",
    "sample_process",
    "write_truth",
]
