"""The figures and tables of the two steering studies."""

from stages.report.steering import backtracking, misalignment
from stages.report.steering.shared import FIGURE_4A, FIGURE_5A

STEERING = [FIGURE_4A, FIGURE_5A, *misalignment.PLOTS, *backtracking.PLOTS]
