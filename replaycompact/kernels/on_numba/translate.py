"""From a kernel's Python to LLVM's intermediate code, with Numba's front end alone.

`numba.njit` would optimize every helper and make machine code of it, again for each constant that
it is called with, and once more inside each caller. That is most of its time. Here a helper is
translated once, and `native` optimizes a whole bundle of kernels together.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import cache, wraps
from types import FunctionType
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import codegen, compiler, typed_passes, typing, untyped_passes
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, type_callable

Function = TypeVar("Function", bound=Callable[..., Any])

_TYPES = {"int": types.int64, "float": types.float64}

# Those of Numba's passes that code without arrays, closures or exceptions needs.
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


def helper(function: Function) -> Function:
    """Let kernels call this function, which is then copied into each caller."""
    return _callable(function, inline=True)


def subroutine(function: Function) -> Function:
    """Let kernels call this function, which is too long to copy into each caller."""
    return _callable(function, inline=False)


def _callable(function: Function, *, inline: bool) -> Function:
    @wraps(function)
    def signature(*given: Any) -> Any:
        return _translate(function, tuple(map(types.unliteral, given)), inline).signature

    def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        translated = _translate(function, signature.args, inline)
        context.add_linking_libs([translated.library])
        return _call(context, builder, translated, values)

    type_callable(function)(lambda _: signature)
    lower_builtin(function, types.VarArg(types.Any))(call)
    return function


def argument_kinds(kernel: Callable[..., None]) -> list[str]:
    """`"int"` or `"float"` for each argument, as it is annotated."""
    return [kind for name, kind in kernel.__annotations__.items() if name != "return"]


def translate(kernels: Mapping[str, Callable[..., None]]) -> list[str]:
    """The modules that define these kernels, as C functions of these names, and all they call."""
    context, needed = _context(), []
    entries = context.create_module("entries")
    for name, function in kernels.items():
        arguments = tuple(_TYPES[kind] for kind in argument_kinds(function))
        translated = _translate(function, arguments, True)
        needed.append(translated.library)
        shape = ir.FunctionType(ir.VoidType(), [context.get_value_type(t) for t in arguments])
        entry = ir.Function(entries, shape, name)
        builder = ir.IRBuilder(entry.append_basic_block())
        _call(context, builder, translated, entry.args)
        builder.ret_void()
    return [str(entries), *[library.get_llvm_str() for library in _with_callees(needed)]]


def _call(context: Any, builder: Any, callee: Any, values: Any) -> Any:
    # Kernels raise nothing, so the status is not checked.
    _, value = context.call_internal_no_propagate(builder, callee.fndesc, callee.signature, values)
    return value


def _with_callees(libraries: Iterable[Any]) -> list[Any]:
    found = list(libraries)
    for library in found:
        for callee in library.callees if isinstance(library, _Unoptimized) else ():
            if callee not in found:
                found.append(callee)
    return found


@cache
def _translate(function: Any, arguments: tuple[Any, ...], inline: bool) -> Any:
    flags = compiler.Flags()
    flags.error_model, flags.forceinline, flags.nrt = "numpy", inline, False
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    context = _context()
    library = _Unoptimized(context.codegen(), function.__name__)
    copy = FunctionType(function.__code__, function.__globals__ | _BUILTINS)
    translated = compiler.compile_extra(
        context.typing_context, context, copy, arguments, None, flags, {}, library, _Pipeline
    )
    if not inline:
        library.module.get_global(translated.fndesc.mangled_name).attributes.add("noinline")
    return translated


@cache
def _context() -> Any:
    return cpu_target.target_context.subtarget(typing_context=_Remembering())


class _Remembering(typing.Context):
    """Works out once that an int plus an int is an int, which Numba does for every sum."""

    def __init__(self) -> None:
        super().__init__()
        self._signatures: dict[Any, Any] = {}

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        call = function, tuple(arguments), tuple(dict(keywords).items())
        if call not in self._signatures:
            self._signatures[call] = super().resolve_function_type(function, arguments, keywords)
        return self._signatures[call]


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        manager = PassManager("kernel")
        for each in _PASSES:
            manager.add_pass(each, each.name())
        manager.finalize()
        return [manager]


class _Unoptimized(codegen.JITCodeLibrary):
    """Keeps a function's code as it is given. Numba's own libraries compile it at once."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.callees: list[Any] = []

    def add_ir_module(self, module: ir.Module) -> None:
        self.module = module

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)

    def get_llvm_str(self) -> str:
        return str(self.module)


def _extreme(beats: Callable[[Any, Any], Any]) -> Any:
    @intrinsic
    def choose(typer: Any, a: Any, b: Any) -> Any:
        kind = typer.unify_types(types.unliteral(a), types.unliteral(b))

        def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
            compare = context.get_function(beats, types.boolean(kind, kind))
            return builder.select(compare(builder, values[::-1]), values[1], values[0])

        return kind(kind, kind), build

    return choose


# Numba compiles a function of its own for every pair of types that these are called with.
_BUILTINS = {"min": _extreme(operator.lt), "max": _extreme(operator.gt)}
