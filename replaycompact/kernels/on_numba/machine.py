"""What Numba lacks for raw memory: pointers from addresses, bit casts, prefetches and copies."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .translate import helper

Pointer = Any  # indexed like an array, with no bounds and no negative indices

_BYTES = ir.IntType(8).as_pointer()
_I32 = ir.IntType(32)


@intrinsic
def at(_: Any, address: Any, dtype: Any) -> Any:
    """A pointer to `dtype` at an integer address."""
    result = types.CPointer(dtype.dtype)

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), build


@intrinsic
def as_float(_: Any, bits: Any) -> Any:
    """The float32 or float64 with the bits of this int32 or int64."""
    return _bit_cast(bits, {32: types.float32, 64: types.float64}[bits.bitwidth])


@intrinsic
def as_bits(_: Any, value: Any) -> Any:
    return _bit_cast(types.float64, types.int64)


def _bit_cast(source: Any, result: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(source), build


@intrinsic(prefer_literal=True)
def words(_: Any, address: Any, count: Any) -> Any:
    """The tuple of `count` int64 at an address."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        values = ir.ArrayType(ir.IntType(64), count.literal_value)
        return builder.load(builder.inttoptr(args[0], values.as_pointer()), align=8)

    return types.UniTuple(types.int64, count.literal_value)(types.int64, count), build


@intrinsic(prefer_literal=True)
def on_stack(_: Any, count: Any, dtype: Any) -> Any:
    """A pointer to `count` uninitialised values, which last as long as the calling function."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        element = context.get_data_type(dtype.dtype)
        return cgutils.alloca_once(builder, element, size=count.literal_value)

    return types.CPointer(dtype.dtype)(count, dtype), build


@intrinsic
def address_in_kernel(_: Any, pointer: Any) -> Any:
    """The inverse of `at`."""
    return types.int64(pointer), lambda _, builder, __, args: builder.ptrtoint(
        args[0], ir.IntType(64)
    )


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        shape = ir.FunctionType(ir.VoidType(), [_BYTES, _I32, _I32, _I32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [_BYTES], shape)
        builder.call(function, [builder.inttoptr(args[0], _BYTES), _I32(0), _I32(3), _I32(1)])

    return types.void(types.int64), build


@intrinsic
def bit_length(_: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.sub(ir.IntType(64)(64), builder.ctlz(args[0], ir.IntType(1)(0)))

    return types.int64(types.uint64), build


@intrinsic(prefer_literal=True)
def transfer_fixed(_: Any, to: Any, source: Any, size: Any, both_ways: Any) -> Any:
    """Copy or exchange a constant number of bytes through registers, at any alignment."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        chunk = ir.VectorType(ir.IntType(8), size.literal_value).as_pointer()
        to, source = (builder.inttoptr(address, chunk) for address in args[:2])
        value = builder.load(source, align=1)
        if both_ways.literal_value:
            builder.store(builder.load(to, align=1), source, align=1)
        builder.store(value, to, align=1)

    return types.void(types.int64, types.int64, size, both_ways), build


@intrinsic
def _stream_line(_: Any, to: Any, source: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        line = ir.VectorType(ir.IntType(64), 8).as_pointer()
        to, source = (builder.inttoptr(address, line) for address in args)
        store = builder.store(builder.load(source, align=1), to, align=64)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(types.int64, types.int64), build


@intrinsic
def fence(_: Any) -> Any:
    """Make what `stream_bytes` wrote visible to other threads."""

    def build(context: Any, builder: Any, *_: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), build


@intrinsic
def _memcpy(_: Any, to: Any, source: Any, size: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        to, source = (builder.inttoptr(address, _BYTES) for address in args[:2])
        cgutils.raw_memcpy(builder, to, source, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), build


@helper
def copy_bytes(to: int, source: int, size: int) -> None:
    # Rows are mostly too short to repay a memcpy. The last chunk overlaps the one before it.
    if size >= 32:
        if size > 2048:
            _memcpy(to, source, size)
            return
        done = 0
        while done < size - 32:
            transfer_fixed(to + done, source + done, 32, False)
            done += 32
        transfer_fixed(to + size - 32, source + size - 32, 32, False)
    elif size >= 16:
        transfer_fixed(to, source, 16, False)
        transfer_fixed(to + size - 16, source + size - 16, 16, False)
    elif size >= 8:
        transfer_fixed(to, source, 8, False)
        transfer_fixed(to + size - 8, source + size - 8, 8, False)
    elif size >= 4:
        transfer_fixed(to, source, 4, False)
        transfer_fixed(to + size - 4, source + size - 4, 4, False)
    elif size >= 2:
        transfer_fixed(to, source, 2, False)
        transfer_fixed(to + size - 2, source + size - 2, 2, False)
    elif size:
        transfer_fixed(to, source, 1, False)


@helper
def exchange_bytes(a: int, b: int, size: int) -> None:
    done = 0
    while size - done >= 32:
        transfer_fixed(a + done, b + done, 32, True)
        done += 32
    while size - done >= 4:
        transfer_fixed(a + done, b + done, 4, True)
        done += 4
    while done < size:
        transfer_fixed(a + done, b + done, 1, True)
        done += 1


@helper
def prefetch_bytes(address: int, size: int) -> None:
    # The hardware follows a long run by itself once it has begun.
    line, end = address & -64, address + min(size, 1024)
    while line < end:
        prefetch(line)
        line += 64


@helper
def stream_bytes(to: int, source: int, size: int) -> None:
    """`copy_bytes`, with whole lines sent past the cache so that they need not be read first.

    Call `fence` before anyone reads them.
    """
    line, end = (to + 63) & -64, (to + size) & -64
    if line >= end:
        copy_bytes(to, source, size)
        return
    if line > to:
        copy_bytes(to, source, line - to)
    while line < end:
        _stream_line(line, source + line - to)
        line += 64
    if end < to + size:
        copy_bytes(end, source + end - to, to + size - end)


@helper
def prefetch_edges(address: int, size: int) -> None:
    """Fetch the lines that `stream_bytes` will write only a part of."""
    if address & 63 or size < 64:
        prefetch(address)
    if (address + size) & 63:
        prefetch(address + size)


def address_of(tensor: Any) -> int:
    return 0 if tensor is None else tensor.data_ptr()
