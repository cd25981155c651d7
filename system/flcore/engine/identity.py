"""What must be the same for a stored run to be this run."""

import argparse
import ast
import contextlib
import dis
import enum
import hashlib
import inspect
import numbers
import site
import sys
import sysconfig
import textwrap
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from flcore.config import Files, Hardware, Inert
from flcore.engine.job import Job, Station

_FREE_TO_CHANGE = {"global_rounds", "times", "prev", "plugin"} | {
    name for group in (Hardware, Files, Inert) for name in group.fields()
}
_OWN_CODE = ("flcore.algorithms", "flcore.models", "flcore.ops", "flcore.vertical")
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_PLAIN_VALUES = (str, bytes, numbers.Number, np.generic, type(None), range, PurePath, enum.Enum, torch.dtype)


def telling_settings(job: Job) -> dict[str, Any]:
    """Those that make it another run if they change."""
    free = _FREE_TO_CHANGE - ({"global_rounds"} if job.method.scheduled else set())
    return {
        name: value for name, value in job.cfg.as_dict().items() if name not in free
    } | job.options.as_dict()


def identity(station: Station) -> dict[str, Any]:
    job, method, network = station.job, station.job.method, station.setting.network.module
    settings = telling_settings(job)
    if job.cfg.profiles:
        settings["profiles"] = hashlib.sha256(Path(job.cfg.profiles).read_bytes()).hexdigest()[:16]
    shapes = [(name, tuple(tensor.shape)) for name, tensor in network.state_dict().items()]
    kinds = [type(part) for part in network.modules()]
    derived = [each for name, each in vars(method.options).items() if _is_code(each) and name[:2] != "__"]
    return {
        **settings,
        "the partition": job.shards.source.partition_hash,
        "the method's code": _digest(
            method.server, method.client, method.network, method.shared, method.personal, *derived
        ),
        "the model's code": _digest(job.architecture.build, repr(network), repr(shapes), *kinds),
    }


def _is_code(member: Any) -> bool:
    return isinstance(member, property | FunctionType)


def _digest(*roots: Any) -> str:
    """Of all the code and values that the roots refer to; the rest of their files does not count."""
    digest, seen, pending = hashlib.sha256(), {}, list(roots[::-1])
    while pending:
        thing = pending.pop()
        if isinstance(thing, _PLAIN_VALUES):
            digest.update(repr(thing).encode() + b"\0")
        elif id(thing) not in seen:
            seen[id(thing)] = thing
            pending += reversed(list(_contents(thing)))
    return digest.hexdigest()[:16]


def _contents(thing: Any) -> Iterator[Any]:
    if isinstance(thing, tuple | list | set | frozenset):
        yield len(thing)
        yield from thing if isinstance(thing, tuple | list) else sorted(thing, key=repr)
    elif isinstance(thing, Mapping):
        yield from thing.items()
    elif isinstance(thing, torch.Tensor | np.ndarray):
        array = thing.detach().cpu().double().numpy() if isinstance(thing, torch.Tensor) else thing
        yield array.tolist() if array.dtype == object else hashlib.sha256(array.tobytes()).digest()
    elif isinstance(thing, partial):
        yield from (thing.func, thing.args, thing.keywords)
    elif isinstance(thing, MethodType):
        yield from (thing.__func__, thing.__self__)
    elif isinstance(thing, property):
        yield thing.fget
    elif isinstance(thing, type):
        yield from _of_class(thing) if _is_followed(thing) else [thing.__name__]
    elif _is_followed(type(thing)) or isinstance(
        thing, argparse.Namespace | SimpleNamespace | torch.nn.Module
    ):
        yield from (type(thing), getattr(thing, "__dict__", None))
    elif (
        callable(thing)
        and isinstance(function := inspect.unwrap(thing), FunctionType)
        and _is_followed(function)
    ):
        yield from _of_function(function)
    else:
        yield getattr(thing, "__name__", type(thing).__name__)


def _of_class(cls: type) -> Iterator[Any]:
    yield from cls.__bases__
    for name, member in sorted(vars(cls).items()):
        if not name.startswith(("__", "_abc")) or name in ("__init__", "__call__"):
            # Through static and class methods and cached properties.
            yield (
                name,
                member
                if isinstance(member, partial)
                else getattr(member, "__func__", getattr(member, "func", member)),
            )


def _of_function(function: FunctionType) -> Iterator[Any]:
    code, is_ours = function.__code__, (function.__module__ or "").startswith(_OWN_CODE)
    # Our source is the same under every Python. The user's may have been edited since it was loaded.
    yield _source(code) if is_ours and function.__name__ != "<lambda>" else _instructions(code)
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
    names = list(_names(code))
    # A notebook's variables come and go, and its `data` is not what `self.data` refers to.
    read = names if is_ours else _globals_read(code)
    for value in (function.__globals__[name] for name in read if name in function.__globals__):
        if not isinstance(value, ModuleType):
            yield value
        elif _is_followed(value):
            yield from (vars(value)[name] for name in names if name in vars(value))


def _is_followed(thing: Any) -> bool:
    """The user's code and our methods and models, but not the engine or other libraries."""
    module = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__ or ""
    return module.startswith(_OWN_CODE) or is_users(module)


def is_users(module: str) -> bool:
    """`__main__` is, even on a Ray worker, where the name stands for the script that sent the code."""
    package = module.split(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_library = package == "flcore" or package in sys.stdlib_module_names or file.startswith(_LIBRARIES)
    return package == "__main__" or not is_library


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _globals_read(code: CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from _globals_read(step.argval)


def _instructions(code: CodeType) -> list[Any]:
    return [(step.opname, _operand(step.argval)) for step in dis.get_instructions(code)]


def _operand(value: Any) -> Any:
    """Containers are copied, since functions share equal constants only until they are sent to a worker."""
    if isinstance(value, tuple | frozenset):
        return [_operand(each) for each in (value if isinstance(value, tuple) else sorted(value, key=repr))]
    return _instructions(value) if isinstance(value, CodeType) else value


@cache
def _source(code: CodeType) -> str:
    """Without comments or docstring; empty for generated code, such as a dataclass's."""
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return ""
    if ast.get_docstring(function):
        del function.body[0]
    return ast.unparse(function)
