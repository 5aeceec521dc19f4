"""Creates replicas: shallow copies of a model that share its tensors.

A replica starts with the model's hooks, but has its own hook registries and training mode. Code
that inspects a model sets hooks and modes on a replica, so that several threads can inspect and
call one model without affecting each other's results.

Modules also refer to each other outside `_modules`: through bound methods, closures, partials and
containers. These references are redirected to the replicas, so the original is never called.
"""

import copy
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

# The names of the dicts in which every module stores its parameters, buffers, children and hooks.
_REGISTRY_NAMES = frozenset(
    name for name, value in vars(nn.Module()).items() if isinstance(value, dict)
)
# Attributes of these types are shared without a search for references to modules, for speed.
_UNSEARCHED_TYPES = frozenset({bool, int, float, str, set, type(None)})

type ReplicasById = dict[int, nn.Module]  # The key is the id of the original module.


def replicate(model: nn.Module) -> nn.Module:
    """Create a replica, in microseconds per module whatever the size of its tensors.

    Args:
        model: Any module. It is not modified.

    Returns:
        A module of the same class in evaluation mode, which shares the tensors of `model`.
        TorchScript modules are deep-copied instead.
    """
    originals = list(model.modules())
    # All replicas are allocated first, because an attribute can refer to any of them.
    replicas = {id(module): _allocate_replica(module) for module in originals}
    for module in originals:
        if not isinstance(module, torch.jit.ScriptModule):
            _copy_attributes(module, replicas[id(module)], replicas)
    return replicas[id(model)]


def _allocate_replica(module: nn.Module) -> nn.Module:
    """Return an uninitialized instance of the same class, or a deep copy of a script module."""
    if isinstance(module, torch.jit.ScriptModule):  # Its state is stored in C++, not in `vars`.
        return copy.deepcopy(module).eval()
    return object.__new__(type(module))


def _copy_attributes(original: nn.Module, replica: nn.Module, replicas: ReplicasById) -> None:
    """Initialize `replica` from `original`, in evaluation mode and uncompiled."""
    attributes = vars(replica)
    for name, value in vars(original).copy().items():
        if name in _REGISTRY_NAMES:
            registry = value.copy()
            attributes[name] = _redirect_references(registry, replicas) if registry else registry
        elif type(value) in _UNSEARCHED_TYPES:
            attributes[name] = value
        else:
            attributes[name] = _redirect_references(value, replicas)
    # Not `eval()`: some layers override it to modify their weights in place.
    attributes["training"] = False
    # Compiled code would call the original modules.
    attributes.pop("_compiled_call_impl", None)
    if "_orig_mod" in replica._modules:  # A `torch.compile` wrapper stores its model there.
        attributes["forward"] = replica._orig_mod


def _redirect_references(value: Any, replicas: ReplicasById) -> Any:
    """Return a copy of `value` that refers to replicas, or `value` if it refers to no original."""
    if isinstance(value, nn.Module):
        return replicas.get(id(value), value)
    if isinstance(value, MethodType) and id(value.__self__) in replicas:
        return MethodType(value.__func__, replicas[id(value.__self__)])
    if isinstance(value, FunctionType):
        return _redirect_function(value, replicas)
    if type(value) is partial:
        return _redirect_partial(value, replicas)
    if type(value) in (list, tuple):
        items = [_redirect_references(item, replicas) for item in value]
        is_unchanged = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_unchanged else type(value)(items)
    if isinstance(value, dict):
        changed_items = {}
        for key, item in value.items():
            redirected = _redirect_references(item, replicas)
            if redirected is not item:
                changed_items[key] = redirected
        return value | changed_items if changed_items else value
    return value


def _redirect_partial(original: partial[Any], replicas: ReplicasById) -> partial[Any]:
    """Redirect the function and the bound arguments of a `functools.partial`."""
    fields = (original.func, original.args, original.keywords)
    redirected_fields = _redirect_references(fields, replicas)
    if redirected_fields is fields:
        return original
    function, args, keywords = redirected_fields
    return partial(function, *args, **keywords)


def _redirect_function(function: FunctionType, replicas: ReplicasById) -> FunctionType:
    """Redirect the modules and bound methods in a function's closure and global variables.

    In `self.step = lambda x: self.layer(x)`, `self` is in the closure. In a script's
    `model.forward = lambda x: model.fc(x)`, `model` is a global variable.
    """
    global_references = {}
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if _is_original_reference(value, replicas):
            global_references[name] = _redirect_references(value, replicas)

    closure = list(function.__closure__ or ())
    has_closure_reference = False
    for index, cell in enumerate(closure):
        is_bound = cell != CellType()  # Reading an empty cell raises an error.
        if is_bound and _is_original_reference(cell.cell_contents, replicas):
            closure[index] = CellType(_redirect_references(cell.cell_contents, replicas))
            has_closure_reference = True

    if not (global_references or has_closure_reference):
        return function
    redirected = FunctionType(
        function.__code__,
        function.__globals__ | global_references,
        argdefs=function.__defaults__,
        closure=tuple(closure),
    )
    redirected.__kwdefaults__ = function.__kwdefaults__
    return redirected


def _is_original_reference(value: Any, replicas: ReplicasById) -> bool:
    """Return whether `value` is a module that has a replica, or a bound method of one."""
    owner = value.__self__ if isinstance(value, MethodType) else value
    return id(owner) in replicas
