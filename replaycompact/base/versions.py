"""What differs between the supported versions of Python, torch, Numba and Triton.

Gymnasium's vector envs differ too, and `integrations/_vector_envs.py` evens those out.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

if sys.version_info >= (3, 11):
    from typing import Self as Self
else:
    from typing_extensions import Self as Self


def release(version: str) -> tuple[int, int]:
    """The major and minor numbers, so that a vendor's `2.7.0a0+nv25.3` counts as 2.7."""
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


TORCH = release(torch.__version__)

# torch 2.4 cannot compile an operator that changes a list of tensors, 2.5 compiles again for each
# beta, and 2.6 copies the tensors that it should compact in place.
COMPILES_CALLS = TORCH >= (2, 7)

# Keeps an operator out of the CUDA graphs of mode="reduce-overhead". torch 2.7 has no such tag, but
# captures nothing that touches the CPU, where a buffer's handle is.
NO_CUDA_GRAPH = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()


def refuse_compiled_call(name: str) -> None:
    raise RuntimeError(
        f"Calling replaycompact's {name} inside torch.compile needs torch 2.7 or later, and this "
        f"is {torch.__version__}. Upgrade torch, or make the call outside the compiled function."
    )


# Dynamo then runs it while tracing, instead of hiding its message behind a graph break. This is all
# that `torch.compiler.assume_constant_result` does, after an import that takes a second.
vars(refuse_compiled_call)["_dynamo_marked_constant"] = True


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Without the lock that all instances share, which a forked child could inherit held."""

        def __init__(self, function: Callable[..., Any]) -> None:
            super().__init__(function)
            self.lock = contextlib.nullcontext()


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note(note)`. Python 3.10 prints no notes, so there it joins the message."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
        return
    vars(error).setdefault("__notes__", []).append(note)
    if error.args == (str(error),):
        error.args = (f"{error}\n{note}",)
    if note not in str(error):  # its class composes the message, as OSError does
        logging.getLogger("replaycompact").warning("%s: %s", type(error).__name__, note)


def increment_versions(tensors: Iterable[Tensor]) -> None:
    """Tell autograd that a kernel has changed these tensors in place."""
    if TORCH >= (2, 5):
        torch.autograd.graph.increment_version(tensors)
        return
    for tensor in tensors:
        if not tensor.is_inference():  # which has no version
            torch.autograd.graph.increment_version(tensor)


def register_dataclass(cls: type, name: str) -> None:
    """Make a dataclass a pytree, whose children are its fields that are not None."""
    if TORCH >= (2, 8):
        pytree.register_dataclass(cls, serialized_type_name=name)
        return
    names = [field.name for field in fields(cls)]

    def flatten(value: Any) -> tuple[list[Any], list[str]]:
        present = [name for name in names if getattr(value, name) is not None]
        return [getattr(value, name) for name in present], present

    def flatten_with_keys(value: Any) -> tuple[list[tuple[Any, Any]], list[str]]:
        children, present = flatten(value)
        return list(zip(map(pytree.GetAttrKey, present), children, strict=True)), present

    def unflatten(children: Iterable[Any], present: list[str]) -> Any:
        return cls(**dict.fromkeys(names) | dict(zip(present, children, strict=True)))

    pytree.register_pytree_node(
        cls, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
    )


def optimize_llvm(module: Any, machine: Any) -> None:
    """Run LLVM's -O3 on a module. llvmlite 0.45, of Numba 0.62, replaced the interface to it."""
    import llvmlite.binding as llvm

    if hasattr(llvm, "create_pass_manager_builder"):
        builder, passes = llvm.create_pass_manager_builder(), llvm.create_module_pass_manager()
        builder.opt_level, builder.loop_vectorize, builder.inlining_threshold = 3, True, 275
        machine.add_analysis_passes(passes)
        builder.populate(passes)
        passes.run(module)
    else:
        options = llvm.create_pipeline_tuning_options()
        options.speed_level, options.loop_vectorization, options.slp_vectorization = 3, True, False
        # Functions that are tidied before they are inlined have more of their loops unrolled.
        for function in module.functions:
            if not function.is_declaration:
                builder = llvm.create_pass_builder(machine, options)
                builder.getFunctionPassManager().run(function, builder)
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)


OLDEST_TRITON = 3, 3  # the first whose kernels take tuples


class Triton(NamedTuple):
    constexpr_function: Callable[[Callable[..., Any]], Any]
    masks_histograms: bool


@cache
def triton() -> Triton:
    """What the GPU kernels need from the installed Triton, in one form."""
    import triton
    import triton.language as tl

    if not hasattr(tl.constexpr, "__getitem__"):  # 3.3 cannot index a constant tuple
        tl.constexpr.__getitem__ = lambda self, index: tl.constexpr(self.value[index])
        tl.constexpr.__len__ = lambda self: len(self.value)
    version = release(triton.__version__)
    return Triton(
        triton.constexpr_function if version >= (3, 5) else tl.constexpr, version > (3, 3)
    )
