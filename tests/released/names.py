"""The public names and their signatures. To pin a release's, run this as `stored.py` is run:

PYTHONPATH=. python <this file> > <this folder>/<its commit>/names.json
"""

import importlib
import inspect
import json

SPECIAL = "__call__", "__enter__", "__getitem__", "__iter__", "__len__", "__next__"
ADAPTERS = "cleanrl", "gymnasium", "hook", "ray", "sb3", "simulator", "torchrl"
MODULES = ["replaycompact", "replaycompact.integrations"]
MODULES += [f"replaycompact.integrations.{name}" for name in ADAPTERS]


def parameters(function):
    """Each one's name, kind and default, which is None if it has none."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def describe(member):
    if isinstance(member, property):
        return "assignable" if member.fset else "readable"
    return parameters(member) if callable(member) and inspect.isroutine(member) else "readable"


def is_ours(kind):
    return kind.__module__.startswith("replaycompact")


def public_names(module_name):
    """Whatever a module exports, and the members that this library gives its classes."""
    module, found = importlib.import_module(module_name), {}
    for name in module.__all__:
        thing = getattr(module, name)
        if not inspect.isclass(thing):
            found[name] = describe(thing)
            continue
        found[name] = parameters(thing)
        for member in {m for kind in filter(is_ours, thing.__mro__) for m in vars(kind)}:
            if not member.startswith("_") or member in SPECIAL:
                found[f"{name}.{member}"] = describe(getattr(thing, member))
    return dict(sorted(found.items()))


if __name__ == "__main__":
    lines = [
        f"{json.dumps(f'{module}:{name}')}: {json.dumps(form)}"
        for module in MODULES
        for name, form in public_names(module).items()
    ]
    print("{\n" + ",\n".join(lines) + "\n}")
