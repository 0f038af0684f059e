"""Whether and how a Python object that the user handed over can go to another process."""

import builtins
import dis
import functools
import inspect
import io
import logging
import marshal
import re
import sys
from collections.abc import Iterator
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

_CONSTANTS = (str, bytes, int, float, complex, type(None), range, re.Pattern, PurePath, logging.Logger)


def pickled(thing: Any) -> bytes:
    """Pickle the user's own code by value: their module may not be importable, or may do work when imported."""
    module = inspect.getmodule(thing.func if isinstance(thing, functools.partial) else thing)
    if module is None or not _is_users(module) or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        return _dumps(thing)
    cloudpickle.register_pickle_by_value(module)
    try:
        return _dumps(thing)
    finally:
        cloudpickle.unregister_pickle_by_value(module)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, CodeType):  # cloudpickle would drop its file's name, and tracebacks their lines
            return marshal.loads, (marshal.dumps(thing),)
        return super().reducer_override(thing)


def _dumps(thing: Any) -> bytes:
    with io.BytesIO() as file:
        _Pickler(file).dump(thing)
        return file.getvalue()


def may_keep_state(thing: Any, seen: frozenset[int] = frozenset()) -> bool:
    """Whether calling it could change something that its owner can see. In doubt, yes."""
    if isinstance(thing, _CONSTANTS) or id(thing) in seen:
        return False
    if isinstance(thing, ModuleType):
        return _is_users(thing)
    if isinstance(thing, tuple | frozenset):
        parts = list(thing)
    elif isinstance(thing, functools.partial):
        parts = [thing.func, *thing.args, *thing.keywords.values()]
    elif isinstance(thing, BuiltinFunctionType):
        parts = [thing.__self__]  # the list, for `seen.append`
    elif isinstance(thing, FunctionType | type) and not _is_users(inspect.getmodule(thing)):
        parts = [thing.__wrapped__] if hasattr(thing, "__wrapped__") else []
    elif isinstance(thing, FunctionType) and not _rebinds(thing.__code__):
        parts = list(_reached(thing))
    else:
        return True
    return any(may_keep_state(part, seen | {id(thing)}) for part in parts)


def _is_users(module: ModuleType | None) -> bool:
    if module is None:
        return True
    package = module.__name__.partition(".")[0]
    installed = re.search(r"[/\\](site|dist)-packages[/\\]", getattr(module, "__file__", None) or "")
    return package == "__main__" or not (installed or package == "greenroom" or package in sys.stdlib_module_names)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _rebinds(code: CodeType) -> bool:
    """Whether it assigns to a `global` or `nonlocal` name, or to an attribute, which may be a module's or its own."""
    return any(
        step.opname in ("STORE_GLOBAL", "STORE_ATTR")
        or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for step in _instructions(code)
    )


def _reached(function: FunctionType) -> Iterator[Any]:
    yield function.__defaults__
    yield from (function.__kwdefaults__ or {}).values()
    yield from vars(function).values()
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # to be assigned later, which a copy would miss
            yield cell
    for step in _instructions(function.__code__):
        if step.opname == "LOAD_GLOBAL" and (step.argval in function.__globals__ or not hasattr(builtins, step.argval)):
            yield function.__globals__.get(step.argval, function.__globals__)
