"""Checks on a user's own dictionary: that its codes are local, and whether it has changed."""

import hashlib
import json
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, is_dataclass
from enum import Enum
from functools import cached_property, partial
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tempbench.devices import threads
from tempbench.dictionaries.base import Dictionary
from tempbench.errors import require
from tempbench.files import raw_bytes

TOLERANCE = 1e-4
"""A change in a code, as a share of the largest code, that is more than rounding."""


def _probe(x: Tensor, window: int) -> Tensor:
    """Two short sequences (2, positions, width) of x's own tokens, repeated if they are few."""
    tokens = x.reshape(-1, x.shape[-1]).float()
    length = window + min(max(x.shape[-2] - window, 8), 32)
    return tokens[torch.arange(2 * length) % len(tokens)].view(2, length, -1)


@torch.no_grad()
def check_local(dictionary: Dictionary, x: Tensor) -> bool:
    """Raise an InputError if a code depends on anything that it should not read.

    Suites lay sequences end to end and cut windows out, so such a code would get wrong scores.
    x (..., positions, width) holds real activations. Each trial alters some tokens and keeps the
    shape, so that rounding stays the same. The result is False if no latent fired, in which case
    the trials show nothing.
    """
    c = dictionary.config
    x = _probe(x, c.window)
    expected = dictionary.encode(x).to_dense()[0]

    def same(altered: Tensor, windows: slice, shift: int = 0) -> bool:
        found = dictionary.encode(altered).to_dense()[0].roll(-shift, 0)
        return bool((found - expected)[windows].abs().max() <= TOLERANCE * expected.abs().max())

    def ignores(tokens: tuple[int, slice], windows: slice) -> bool:
        for scale in (0.1, 5):  # a budget shared with other tokens may be won or lost
            altered = x.clone()
            altered[tokens] = scale * other[tokens]
            if not same(altered, windows):
                return False
        return True

    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
    other = x.flip(0, 1) + noise * x.square().mean().sqrt()
    everything, middle = slice(None), len(expected) // 2
    cuts = (1, middle, middle + 1, len(expected) - 1)
    require(
        same(x, everything),
        "This dictionary gives different codes for the same input. Call .eval() on its module, "
        "and turn off any dropout or noise.",
    )
    require(
        ignores((1, everything), everything),
        "This dictionary's codes depend on the other sequences in the batch, as BatchTopK's do in "
        "training. Call .eval() on its module, or select latents by a fixed threshold.",
    )
    require(
        all(ignores((0, slice(cut + c.window - 1, None)), slice(cut)) for cut in cuts),
        f"This dictionary's codes depend on tokens after their window of {c.window}. Code i may "
        f"read no later than position i + {c.window - 1}: correct the window, or make it causal.",
    )
    if c.sample_length is not None:
        require(
            all(ignores((0, slice(cut)), slice(cut, None)) for cut in cuts)
            and same(x.roll(1, 1), slice(-1), shift=1),
            f"This dictionary's codes depend on their position, or on tokens before their window "
            f"of {c.window}. Correct the window, or say that it reads the past: reads_past=True "
            "in tempbench.wrap, or a config whose sample_length is None.",
        )
    return bool(expected.any())


def _tensor_digest(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)} {hashlib.sha256(raw_bytes(tensor)).hexdigest()}"


def _digest(description: object) -> str:
    return hashlib.sha256(json.dumps(description, default=str).encode()).hexdigest()


@torch.no_grad()
def fingerprint(dictionary: Dictionary, x: Tensor) -> str:
    """A hash of the config, the weights, and the exact results on x (..., positions, width)."""
    tensors = dict(dictionary.identifying_tensors())
    with threads(1):  # the order of a sum can depend on the number of threads
        if dictionary.lacks("reconstruction"):
            codes = dictionary.encode(x)
        else:
            codes, tensors["result.reconstruction"], _ = dictionary.reconstruct(x)
    tensors["result.places"], order = (codes.rows * codes.n_latents + codes.indices).sort()
    tensors["result.values"] = codes.values[order]
    hashes = {name: _tensor_digest(tensors[name]) for name in sorted(tensors)}
    config = asdict(dictionary.config)
    if config["k_win"] is None:  # stored keys were made without it
        del config["k_win"]
    return _digest([config, hashes])


_PRINTABLE = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice),
    *(Enum, PurePath, np.generic, torch.dtype),
)
_MODULE_STATE = {*vars(nn.Module()), "model"}
_LIBRARY_FOLDERS = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _names(code: CodeType) -> Iterator[str]:
    """The globals and attributes that a piece of code names, with those of the code inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


class _Description:
    """Turns code and the values that it uses into nested lists, with no addresses or paths."""

    def __init__(self, root: type) -> None:
        self._packages = {_package(kind.__module__) for kind in self._classes(root)}
        self._seen: dict[int, tuple[int, object]] = {}

    @staticmethod
    def _classes(kind: type) -> list[type]:
        ours = ("tempbench", "torch", "builtins", "abc", "typing", "collections", "enum")
        return [base for base in kind.__mro__ if _package(base.__module__) not in ours]

    def _is_users(self, module: str | None) -> bool:
        """Whether a module is the dictionary's own or is not installed, as a notebook is not."""
        if _package(module) in self._packages:
            return True
        if _package(module) in ("tempbench", "torch", *sys.builtin_module_names):
            return False
        file = getattr(sys.modules.get(module or ""), "__file__", None)
        return file is None or not any(map(Path(file).is_relative_to, _LIBRARY_FOLDERS))

    def of(self, value: Any) -> Any:
        if isinstance(value, _PRINTABLE):
            return repr(value)
        if isinstance(value, Tensor):
            return _tensor_digest(value)
        if isinstance(value, np.ndarray):
            return self.of(value.tolist())
        if isinstance(value, tuple):
            return [self.of(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(_digest(self.of(item)) for item in value)
        if isinstance(value, CodeType):
            signature = (value.co_argcount, value.co_varnames, value.co_exceptiontable)
            return self.of((value.co_code, value.co_consts, value.co_names, signature))
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value  # kept alive, so its id stays its own
        return self._object(value)

    def _object(self, value: Any) -> Any:
        if isinstance(value, list):
            return self.of(tuple(value))
        if isinstance(value, Mapping):
            return self.of(tuple(value.items()))
        if isinstance(value, type):
            return self._class(value) if self._is_users(value.__module__) else value.__name__
        if isinstance(value, FunctionType) and self._is_users(value.__globals__.get("__name__")):
            return self._function(value)
        if isinstance(value, MethodType):
            return self.of((value.__func__, value.__self__))
        if isinstance(value, partial):
            return self.of((value.func, value.args, value.keywords))
        if isinstance(value, property):
            return self.of(value.fget)
        if isinstance(value, cached_property):
            return self.of(value.func)
        if isinstance(value, nn.Module):
            own = {name: v for name, v in vars(value).items() if name not in _MODULE_STATE}
            frozen = [name for name, p in value.named_parameters() if not p.requires_grad]
            children = dict(value.named_children())
            return [self._class(type(value)), self._named(own), frozen, self._named(children)]
        if isinstance(value, ModuleType):
            return "module" if self._is_users(value.__name__) else value.__name__
        if hasattr(value, "__wrapped__"):  # staticmethod, classmethod and decorated functions
            return self.of(value.__wrapped__)
        kind = type(value)
        is_record = is_dataclass(value) or isinstance(value, SimpleNamespace | Namespace)
        if is_record or self._is_users(kind.__module__):
            return [self._class(kind), self._named(getattr(value, "__dict__", {}))]
        return str(getattr(value, "__name__", kind.__name__))

    def _named(self, values: Mapping[str, Any]) -> list[Any]:
        return [[name, self.of(values[name])] for name in sorted(values)]

    def _class(self, kind: type) -> list[Any]:
        described: list[Any] = [base.__name__ for base in kind.__mro__]
        for base in self._classes(kind):
            for name, member in sorted(vars(base).items()):
                if isinstance(member, FunctionType):
                    described.append([name, self.of(member.__code__), self.of(member)])
                elif not name.startswith("__"):
                    described.append([name, self.of(member)])
        return described

    def _function(self, function: FunctionType) -> list[Any]:
        names = sorted(set(_names(function.__code__)))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        # An empty cell has no contents to read.
        closure = {name: cell.cell_contents for name, cell in cells if cell != CellType()}
        used = {name: function.__globals__[name] for name in names if name in function.__globals__}
        defaults = (function.__defaults__, function.__kwdefaults__)
        return [self.of((function.__code__, defaults)), self._used(used | closure, names)]

    def _used(self, values: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
        """A function's outside values, with the `names` that it may take from a user's module."""
        described = self._named(values)
        for key in sorted(values):
            value = values[key]
            if isinstance(value, nn.Module):
                described.append(self._named(value.state_dict()))
            elif isinstance(value, ModuleType) and self._is_users(value.__name__):
                inner = {name: vars(value)[name] for name in names if name in vars(value)}
                described.append(self._used(inner, [name for name in names if name not in inner]))
        return described


def code_digest(dictionary: Dictionary | type) -> str:
    """A hash of the code of a user's class, so that an edit to it never reuses an old run.

    It covers the bytecode of the methods, and the user's functions, classes and constants that
    they name. For an instance it covers the plain attributes and the submodules too, but not the
    weights. File names, line numbers and comments do not change it; a new Python version may.
    """
    kind = dictionary if isinstance(dictionary, type) else type(dictionary)
    return _digest(_Description(kind).of(dictionary))
