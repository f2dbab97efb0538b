"""The families of dictionaries. `configs/locked_archs.yaml` builds the architectures on them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Generator

from tempbench.dictionaries.base import Dictionary, DictionaryConfig
from tempbench.dictionaries.crosscoder import Crosscoder, CrosscoderConfig
from tempbench.dictionaries.portable import Portable, PortableConfig
from tempbench.dictionaries.stacked import Stacked, StackedConfig
from tempbench.dictionaries.tfa import TFA, TFAConfig
from tempbench.dictionaries.tsae import TSAE, TSAEConfig
from tempbench.dictionaries.txc_conv import TXCConv, TXCConvConfig
from tempbench.dictionaries.txc_pro import TXCPro, TXCProConfig
from tempbench.errors import require
from tempbench.shard import ALONE, Shard

__all__ = ["FAMILIES", "Dictionary", "DictionaryConfig", "build", "family_of", "is_custom"]


class Family(NamedTuple):
    config: type[DictionaryConfig]
    module: Callable[..., Dictionary]


FAMILIES = {
    "crosscoder": Family(CrosscoderConfig, Crosscoder),
    "stacked": Family(StackedConfig, Stacked),
    "tsae": Family(TSAEConfig, TSAE),
    "tfa": Family(TFAConfig, TFA),
    "txc-pro": Family(TXCProConfig, TXCPro),
    "txc-conv": Family(TXCConvConfig, TXCConv),
    "portable": Family(PortableConfig, Portable),
}


def is_custom(source: Dictionary | DictionaryConfig) -> bool:
    """Whether a dictionary or a config is of a user's own class, which `build` cannot make."""
    if isinstance(source, Dictionary):
        return (type(source.config), type(source)) not in FAMILIES.values()
    return all(type(source) is not family.config for family in FAMILIES.values())


def family_of(config: DictionaryConfig) -> str:
    """The name of the one family that has this class of config."""
    kind = type(config).__name__
    names = [name for name, family in FAMILIES.items() if type(config) is family.config]
    require(
        names,
        f"No built-in family has a {kind}. Pass an instance of your Dictionary subclass instead.",
    )
    require(
        len(names) == 1,
        f"The families {' and '.join(names)} share {kind}. Give each a config class of its own.",
    )
    return names[0]


def build(config: DictionaryConfig, seed: int = 0, shard: Shard = ALONE) -> Dictionary:
    """A dictionary with fresh weights, on the CPU, or one process's shard of that dictionary."""
    module, generator = FAMILIES[family_of(config)].module, Generator().manual_seed(seed)
    return module(config, generator) if shard == ALONE else module(config, generator, shard)
