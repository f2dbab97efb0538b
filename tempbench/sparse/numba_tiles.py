"""A tile of floats as a numba value, which LLVM keeps in vector registers.

numba vectorises a loop over columns, but loads and stores its sums on every pass. With a tile, the
sums stay in registers while a loop runs over a latent's entries. The functions here can be called
only from compiled code, on float32 matrices with contiguous rows, and they check no bounds.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

_GIVEN = config.CPU_FEATURES
FEATURES = (get_host_cpu_features() if _GIVEN is None else _GIVEN).split(",")
"""The instruction sets that numba compiles for, such as `+avx2`."""
TILE = 128 if "+avx512f" in FEATURES else 64
"""Eight of the vector registers."""
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, TILE)
_PLACES = ir.Constant(ir.VectorType(_INT, TILE), list(range(TILE)))
_FLOATS_IN_LINE = 16
_FAST = ("reassoc", "contract", "nsz")
Intrinsic = tuple[Any, Callable[..., Any]]
"""A numba signature, and the function that writes the LLVM instructions."""


class _Tile(types.Type):  # type: ignore[misc]
    pass


_TILE = _Tile("tile")
register_model(_Tile)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def address(context: Any, builder: Any, kind: Any, matrix: Any, index: Any, held: Any) -> Any:
    """A pointer to a value of type `held` at matrix[index], for a matrix of numba's type `kind`."""
    array = context.make_array(kind)(context, builder, matrix)
    pointer = cgutils.get_item_pointer(context, builder, kind, array, index)
    return builder.bitcast(pointer, held.as_pointer())


def _tile_at(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """The address of the tile at matrix[row, column], which are the first three arguments."""
    return address(context, builder, signature.args[0], arguments[0], arguments[1:3], _VECTOR)


def _repeat(builder: Any, value: Any) -> Any:
    """A vector with this scalar in each of its TILE places."""
    blank = ir.Constant(ir.VectorType(value.type, TILE), None)
    first = builder.insert_element(blank, value, _INT(0))
    return builder.shuffle_vector(first, first, ir.Constant(_PLACES.type, None))


def call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    """Call one of LLVM's own functions."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return builder.call(function, arguments, **options)


def _mask(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _PLACES, _repeat(builder, builder.trunc(count, _INT)))


def _if_whole(builder: Any, count: Any) -> Any:
    """Branch on whether a tile is whole, since masked stores are very slow on AMD's AVX2."""
    return builder.if_else(builder.icmp_signed("==", count, count.type(TILE)), likely=True)


@intrinsic
def zeros(_: Any) -> Intrinsic:
    """A tile of zeros."""
    return _TILE(), lambda *_: ir.Constant(_VECTOR, None)


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Intrinsic:
    """The tile of a matrix that starts at (row, column)."""

    def write(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = _tile_at(context, builder, signature, arguments)
        return builder.load(place, align=4, typ=_VECTOR)

    return _TILE(matrix, types.intp, types.intp), write


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, tile: Any) -> Intrinsic:
    """Write a tile into a matrix, starting at (row, column)."""

    def write(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place = _tile_at(context, builder, signature, arguments)
        builder.store(arguments[3], place, align=4)

    return types.void(matrix, types.intp, types.intp, _TILE), write


@intrinsic
def load_part(_: Any, matrix: Any, row: Any, column: Any, count: Any) -> Intrinsic:
    """Like `load`, but it reads only `count` floats, and the rest of the tile is zero."""

    def write(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = _tile_at(context, builder, signature, arguments)
        tile = cgutils.alloca_once(builder, _VECTOR)
        with _if_whole(builder, arguments[3]) as (whole, partial):
            with whole:
                builder.store(builder.load(place, align=4, typ=_VECTOR), tile)
            with partial:
                masked = place, _INT(4), _mask(builder, arguments[3]), _VECTOR(None)
                builder.store(call(builder, f"masked.load.v{TILE}f32.p0", _VECTOR, *masked), tile)
        return builder.load(tile)

    return _TILE(matrix, types.intp, types.intp, types.intp), write


@intrinsic
def store_part(_: Any, matrix: Any, row: Any, column: Any, count: Any, tile: Any) -> Intrinsic:
    """Like `store`, but it writes only the first `count` floats."""

    def write(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place = _tile_at(context, builder, signature, arguments)
        with _if_whole(builder, arguments[3]) as (whole, partial):
            with whole:
                builder.store(arguments[4], place, align=4)
            with partial:
                name, mask = f"masked.store.v{TILE}f32.p0", _mask(builder, arguments[3])
                call(builder, name, ir.VoidType(), arguments[4], place, _INT(4), mask)

    return types.void(matrix, types.intp, types.intp, types.intp, _TILE), write


@intrinsic
def prefetch(_: Any, matrix: Any, row: Any, column: Any) -> Intrinsic:
    """Start to fetch a tile from memory. An address outside the matrix is harmless."""

    def write(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place = _tile_at(context, builder, signature, arguments)
        for offset in range(0, TILE, _FLOATS_IN_LINE):
            # The three constants mean: for reading, into the L2 cache, as data.
            line = builder.gep(builder.bitcast(place, _FLOAT.as_pointer()), [_INT(offset)])
            call(builder, "prefetch.p0", ir.VoidType(), line, _INT(0), _INT(2), _INT(1))

    return types.void(matrix, types.intp, types.intp), write


@intrinsic
def add_scaled(_: Any, total: Any, factor: Any, tile: Any) -> Intrinsic:
    """The tile total + factor · tile, for a scalar factor."""

    def write(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, factor, tile = arguments
        scaled = builder.fmul(_repeat(builder, factor), tile, flags=_FAST)
        return builder.fadd(total, scaled, flags=_FAST)

    return _TILE(_TILE, types.float32, _TILE), write


@intrinsic
def dot(_: Any, a: Any, b: Any) -> Intrinsic:
    """The dot product of two tiles."""

    def write(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # A quarter is two registers, and so two sums that need not wait for each other.
        size, total = TILE // 4, None
        for start in range(0, TILE, size):
            places = ir.VectorType(_INT, size)(list(range(start, start + size)))
            x, y = (builder.shuffle_vector(tile, tile, places) for tile in arguments)
            part = builder.fmul(x, y, flags=["contract"])
            total = part if total is None else builder.fadd(total, part, flags=["contract"])
        name = f"vector.reduce.fadd.v{size}f32"
        return call(builder, name, _FLOAT, _FLOAT(-0.0), total, fastmath=_FAST)

    return types.float32(_TILE, _TILE), write
