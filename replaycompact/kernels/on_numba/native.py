"""From intermediate code to machine code for this processor, and from that to addresses."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import llvmlite.binding as llvm
from numba.core.registry import cpu_target

from ...base.versions import optimize_llvm


def target() -> tuple[str, str, str]:
    """The system, the processor and its features, which `NUMBA_CPU_NAME` can overrule."""
    return cpu_target.target_context.codegen().magic_tuple()


def assemble(modules: Iterable[str], names: Collection[str]) -> bytes:
    """An object file that exports these functions."""
    whole, *others = map(llvm.parse_assembly, modules)
    for other in others:
        whole.link_in(other)
    for symbol in (*whole.functions, *whole.global_variables):
        if not symbol.is_declaration and symbol.name not in names:
            symbol.linkage = "internal"
    whole.verify()
    machine = _machine()
    optimize_llvm(whole, machine)
    return machine.emit_object(whole)


def load(code: bytes, names: Iterable[str]) -> dict[str, int]:
    """Put an object file in memory for good, and find its functions."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    addresses = {name: engine.get_function_address(name) for name in names}
    engine.detach()  # or the code would be freed along with it
    return addresses


def _machine() -> Any:
    triple, processor, features = target()
    family = llvm.Target.from_triple(triple)
    # The relocations that LLVM's loader supports.
    relocation = {"x86": "static", "ppc": "pic"}.get(family.name[:3], "default")
    return family.create_target_machine(processor, features, 3, relocation, "jitdefault", jit=True)
