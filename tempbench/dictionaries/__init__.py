"""The families of dictionaries. `configs/locked_archs.yaml` builds the architectures on them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Generator

from tempbench.dictionaries.base import Dictionary, DictionaryConfig
from tempbench.dictionaries.crosscoder import Crosscoder, CrosscoderConfig
from tempbench.dictionaries.portable import Portable, PortableConfig
from tempbench.dictionaries.stacked import Stacked, StackedConfig
from tempbench.dictionaries.tfa import TFA, TFAConfig
from tempbench.dictionaries.tsae import TSAE, TSAEConfig
from tempbench.dictionaries.txc_pro import TXCPro, TXCProConfig

__all__ = ["FAMILIES", "Dictionary", "DictionaryConfig", "build", "family_of"]


class Family(NamedTuple):
    config: type[DictionaryConfig]
    module: Callable[[Any, Generator], Dictionary]


FAMILIES = {
    "crosscoder": Family(CrosscoderConfig, Crosscoder),
    "stacked": Family(StackedConfig, Stacked),
    "tsae": Family(TSAEConfig, TSAE),
    "tfa": Family(TFAConfig, TFA),
    "txc-pro": Family(TXCProConfig, TXCPro),
    "portable": Family(PortableConfig, Portable),
}


def family_of(config: DictionaryConfig) -> str:
    return next(name for name, family in FAMILIES.items() if type(config) is family.config)


def build(config: DictionaryConfig, seed: int = 0) -> Dictionary:
    """A dictionary with fresh weights, on the CPU."""
    return FAMILIES[family_of(config)].module(config, Generator().manual_seed(seed))
