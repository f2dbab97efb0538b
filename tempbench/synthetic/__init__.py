"""Activations with known temporal features (section 4 of the paper)."""

from tempbench.synthetic.benches import activations, orthonormal_directions
from tempbench.synthetic.chains import Chains
from tempbench.synthetic.hmm import HMM

__all__ = ["HMM", "Chains", "activations", "orthonormal_directions"]
