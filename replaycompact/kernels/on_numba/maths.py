"""Arithmetic that LLVM turns into vector instructions: over a node's 16 children, and powers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .machine import as_bits, as_float
from .translate import helper

_I32, _I64, _F64 = ir.IntType(32), ir.IntType(64), ir.DoubleType()


def _load(builder: Any, pointer: Any, count: int, offset: int = 0) -> Any:
    vector = ir.VectorType(pointer.type.pointee, count)
    first = builder.gep(pointer, [_I64(offset)])
    return builder.load(builder.bitcast(first, vector.as_pointer()), align=1)


def _pick(builder: Any, a: Any, b: Any, entries: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(_I32, len(entries))(entries))


def _splat(builder: Any, value: Any, count: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _I32(0))
    return _pick(builder, single, single, [0] * count)


def _quarters(builder: Any, pointer: Any) -> list[Any]:
    """16 floats, as four vectors of float64."""
    parts = [_load(builder, pointer, 4, offset) for offset in range(0, 16, 4)]
    wide = ir.VectorType(_F64, 4)
    return [part if part.type == wide else builder.fpext(part, wide) for part in parts]


def _reduce(builder: Any, how: str, vector: Any) -> Any:
    shape = ir.FunctionType(_I32, [vector.type])
    name = f"llvm.vector.reduce.{how}.v16i32"
    return builder.call(cgutils.get_or_insert_function(builder.module, shape, name), [vector])


@intrinsic
def sum_of_16(_: Any, pointer: Any) -> Any:
    """In float64, and in a fixed order, so that it depends on the values and nothing else."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        a, b, c, d = _quarters(builder, args[0])
        sums = builder.fadd(builder.fadd(builder.fadd(a, b), c), d)
        sums = builder.fadd(_pick(builder, sums, sums, [0, 1]), _pick(builder, sums, sums, [2, 3]))
        return builder.fadd(*[builder.extract_element(sums, _I32(i)) for i in range(2)])

    return types.float64(pointer), build


@intrinsic
def sums_of_fours(_: Any, pointer: Any) -> Any:
    """The float64 sums of four runs of four."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def fold(a: Any, b: Any, left: list[int], right: list[int]) -> Any:
            return builder.fadd(_pick(builder, a, b, left), _pick(builder, a, b, right))

        a, b, c, d = _quarters(builder, args[0])
        pairs = [fold(x, y, [0, 4, 2, 6], [1, 5, 3, 7]) for x, y in ((a, b), (c, d))]
        sums = fold(pairs[0], pairs[1], [0, 1, 4, 5], [2, 3, 6, 7])
        entries = [builder.extract_element(sums, _I32(i)) for i in range(4)]
        return context.make_tuple(builder, signature.return_type, entries)

    return types.UniTuple(types.float64, 4)(pointer), build


@intrinsic
def max_of_16(_: Any, pointer: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return _reduce(builder, "smax", _load(builder, args[0], 16))

    return types.int32(types.CPointer(types.int32)), build


@intrinsic
def min_of_16(_: Any, pointer: Any, floor: Any, otherwise: Any) -> Any:
    """The least of the int32 above `floor`, or `otherwise` if that is less."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        values = _load(builder, args[0], 16)
        floor, otherwise = (_splat(builder, value, 16) for value in args[1:])
        counted = builder.select(builder.icmp_signed(">", values, floor), values, otherwise)
        return _reduce(builder, "smin", counted)

    return types.int32(types.CPointer(types.int32), types.int32, types.int32), build


@intrinsic(prefer_literal=True)
def compare_64(_: Any, pointer: Any, start: Any, relation: Any, bound: Any) -> Any:
    """A word whose bit i says whether unsigned `pointer[start + i]` so relates to `bound`."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        values = _load(builder, builder.gep(args[0], [args[1]]), 64)
        flags = builder.icmp_unsigned(relation.literal_value, values, _splat(builder, args[3], 64))
        return builder.bitcast(flags, _I64)

    return types.int64(pointer, types.int64, relation, pointer.dtype), build


@intrinsic
def bit_count(_: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """The place of the lowest bit that is set."""
    defined = ir.IntType(1)(0)
    return types.int64(types.int64), lambda _, builder, __, args: builder.cttz(args[0], defined)


_LN2 = math.log(2)
_ROOT_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))
_ROUND = 1.5 * 2**52  # added to a float64, this leaves the nearest integer in its low bits
_ROUND_BITS = int(np.float64(_ROUND).view(np.int64))
# The series of 2 atanh(z) / z in z^2, and of exp(r), highest term first.
_LOG = tuple(2 / k for k in range(19, 0, -2))
_EXP = tuple(1 / math.factorial(k) for k in range(12, -1, -1))


@helper
def power(base: float, exponent: float) -> float:
    """base^exponent, for both >= 0, to 1e-13 or so. Results are clamped to e^±100."""
    bits = as_bits(base)
    twos = (bits - _ROOT_HALF) >> 52
    mantissa = as_float(bits - (twos << 52))
    z = (mantissa - 1) / (mantissa + 1)
    series = 0.0
    for term in _LOG:
        series = series * (z * z) + term
    log = (as_float(twos + _ROUND_BITS) - _ROUND) * _LN2 + series * z
    scaled = min(max(exponent * (log if base > 0 else -1e300), -100.0), 100.0)

    rounded = scaled * (1 / _LN2) + _ROUND
    rest = scaled - (rounded - _ROUND) * _LN2
    series = 0.0
    for term in _EXP:
        series = series * rest + term
    return series * as_float((as_bits(rounded) + 1023) << 52)
