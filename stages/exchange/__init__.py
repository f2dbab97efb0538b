"""The stages that bring dictionaries and results into a store, and take dictionaries out."""

from stages.exchange.adding import AddStep
from stages.exchange.exporting import export_run
from stages.exchange.importing import ImportStep
from stages.jobs.steps import Step
from stages.settings import Settings

__all__ = ["AddStep", "export_run", "import_step"]


def import_step(settings: Settings) -> Step:
    """The step for `tempbench import`."""
    return ImportStep(settings)
