"""What the expression that reads an array attribute does with it next, from its bytecode.

torch and C code need an array's real memory, while `buffer.observations[i]` should copy one row.
No object can do both. Whatever is not recognized here gets the whole array, which is only slower.
"""

from __future__ import annotations

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

DESCRIPTIONS = frozenset(("shape", "dtype", "ndim", "size", "nbytes"))
IN_PLACE_METHODS = frozenset(("fill", "put", "sort", "partition", "resize"))
# Instructions that begin an index, and so take nothing from the stack.
_PUSHES = (
    *("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF"),
    "PUSH_NULL",
)
# Those that may go on with it. None jumps, or reaches below its own operands.
_COMPUTES = (
    *(*_PUSHES, "LOAD_ATTR", "LOAD_METHOD", "BINARY_", "UNARY_", "COMPARE_OP", "BUILD_"),
    *("LIST_EXTEND", "KW_NAMES", "PRECALL", "CALL"),
)
_OPERANDS = {"BINARY_SUBSCR": 1, "STORE_SUBSCR": 1, "BINARY_SLICE": 2, "STORE_SLICE": 2}


class Use(NamedTuple):
    lookups: int = 0  # the subscripts, or `.shape` and the like, that follow at once
    writes: bool = False  # whether the last of them assigns


@lru_cache(maxsize=1024)
def use_at(code: CodeType, offset: int, name: str) -> Use:
    """What becomes of the attribute `name`, which the instruction at `offset` is reading."""
    rest = (
        step
        for step in dis.get_instructions(code)
        if step.offset >= offset and step.opname not in ("EXTENDED_ARG", "NOP")
    )
    first = next(rest, None)
    if first is None or (first.opname, first.argval) != ("LOAD_ATTR", name):
        return Use()
    lookups = 0
    while (kind := _next_lookup(rest)) == "index":
        lookups += 1
    return Use(lookups + (kind is not None), kind == "write")


def _next_lookup(steps: Iterator[dis.Instruction]) -> str | None:
    """Follow the value on top of the stack until something takes it."""
    above = 0
    for step in steps:
        name, symbol = step.opname, step.argrepr if step.opname == "BINARY_OP" else ""
        if not above:
            if name == "LOAD_ATTR" and step.argval in DESCRIPTIONS:
                return "description"
            if name in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in IN_PLACE_METHODS:
                return "write"
            if not (name.startswith(_PUSHES) or (name == "BUILD_LIST" and not step.arg)):
                return None
        elif above == _OPERANDS.get(name) or (above == 1 and symbol == "[]"):
            return "write" if name.startswith("STORE") else "index"
        elif name == "DUP_TOP_TWO" or (name == "COPY" and step.arg == above + 1):
            return "write"  # as in `array[index] += 1`
        elif above == 1 and (name.startswith("INPLACE_") or symbol.endswith("=")):
            return "write"
        elif not name.startswith(_COMPUTES):
            return None
        above += dis.stack_effect(step.opcode, step.arg)
        if above < 1:
            return None
    return None
