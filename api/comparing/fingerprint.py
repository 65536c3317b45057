"""A digest of the code and the data that decide what Python objects do.

It follows everything that an object can reach. An instance leads to its class and its state, a
class to its bases and methods, and a function to its bytecode, defaults, closure, and the globals
and modules that it names. The user's own code is followed like that, wherever it was defined. An
installed library's functions and classes count by their name and its version, though its instances
still count by their state. No address, hash order or line number enters, so a new process gets the
same digest.
"""

from __future__ import annotations

import dis
import hashlib
import importlib
import importlib.util
import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from metaschedule.codegen.target import Rates

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INSTALLED = {"site-packages", "dist-packages"}
_ATOMS = (type(None), bool, int, float, complex, str, type(...))
_HEAP_TYPE = 1 << 9  # the flag of a class that was made while Python ran
_SORT_KEY_PARTS = 200  # how many parts of a set's member are read to sort the members
_SHARED_GENERATORS = ("random", "numpy.random.mtrand")
_UNSEEDED = 2**96  # NumPy draws 128 bits of entropy for a generator that is given no seed


def fingerprint(*objects: object) -> str:
    """Returns a digest that changes whenever one of the objects may behave differently.

    The package of an agent among them is followed like the user's own code, even if installed.
    """
    agents = (each for each in objects if hasattr(each, "propose"))
    packages = {_package(getattr(each, "__module__", None)) for each in agents}
    return _Walk(packages - {"metaschedule", *sys.stdlib_module_names}).digest(objects)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _source(namespace: dict[str, Any]) -> bytes:
    """Returns a module's source, but not the main script's, which also holds the run's settings."""
    with suppress(OSError, KeyError, TypeError):
        if namespace["__name__"] != "__main__":
            return Path(namespace["__file__"]).read_bytes()
    return b""


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _library_name(module: object, name: str) -> tuple[object, ...]:
    loaded = sys.modules.get(_package(module))
    return module, name, str(vars(loaded).get("__version__") if loaded else None)


class _Walk:
    """Visits objects breadth first, so that a long chain of them needs no recursion.

    `packages` are followed like the user's own code, even if they are installed.
    """

    def __init__(self, packages: set[str], for_sorting: bool = False) -> None:
        self._packages, self._for_sorting = packages, for_sorting
        self._seen: dict[int, tuple[int, object]] = {}  # holds each object, so no id is reused
        self._names: set[str] = set()  # every name that the visited code mentions
        self._unvisited: list[dict[str, Any]] = []  # members of the user's modules

    def digest(self, root: object) -> str:
        total, queue, visits = hashlib.sha256(), deque([root]), 0
        while queue and not (self._for_sorting and visits > _SORT_KEY_PARTS):
            value, visits = queue.popleft(), visits + 1
            if type(value) in _ATOMS:
                total.update(f"{hex(value) if type(value) is int else value!a};".encode())
            elif type(value) is bytes or type(value) is bytearray:
                total.update(hashlib.sha256(value).digest())
            else:
                parts = self._parts_once(value)
                total.update(f"({len(parts)}".encode())
                queue.extend(parts)
            if not queue:
                for members in self._unvisited:
                    queue.extend((k, members.pop(k)) for k in sorted(self._names & set(members)))
        return total.hexdigest()[:32]

    def _parts_once(self, value: Any) -> tuple[object, ...]:
        if type(value) is tuple:  # whether equal constants are one object is up to the compiler
            return value
        if id(value) in self._seen:
            return "again", self._seen[id(value)][0]
        if type(value) not in (frozenset, CodeType):
            self._seen[id(value)] = len(self._seen), value
        try:
            return self._parts(value)
        except Exception:  # a lock, an open file, a generator: it has no state that can be read
            return "opaque", type(value)

    def _is_own(self, module: object, file: str | None) -> bool:
        """Whether a module is the user's. The built-in agents are, as a checkout may edit them."""
        if _package(module) == "metaschedule":
            return str(module).startswith("metaschedule.agents")
        if _package(module) in self._packages:
            return True
        if file in (None, "built-in", "frozen"):
            folders = getattr(sys.modules.get(_package(module)), "__path__", ())
            if not (file := next(iter(folders), None)):
                return _package(module) not in sys.stdlib_module_names
        path = Path(str(file))
        return not (path.is_relative_to(_STANDARD_LIBRARY) or _INSTALLED.intersection(path.parts))

    def _is_own_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        if not kind.__flags__ & _HEAP_TYPE:
            return False
        if getattr(module, kind.__qualname__.partition(".")[0], None) is None:
            return True  # made by `type(...)`, or by a file that `runpy` ran
        return self._is_own(kind.__module__, getattr(module, "__file__", None))

    def _parts(self, value: Any) -> tuple[object, ...]:
        kind = type(value)
        if kind is Rates:  # each measurement of one machine gives others
            return ("rates",)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            return self._module(value)
        if kind is FunctionType:
            return self._function(value)
        if kind is CodeType:
            self._names.update(value.co_names, (e for e in value.co_consts if type(e) is str))
            arguments = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
            steps = value.co_code, value.co_exceptiontable
            return steps, value.co_consts, value.co_names, arguments
        if kind in (MethodType, BuiltinMethodType):
            home, name = type(value.__self__).__module__, value.__name__
            if home in _SHARED_GENERATORS and vars(sys.modules[home]).get(name) is value:
                return home, name  # as `random.choice`, of a generator that nobody seeded
            return getattr(value, "__func__", name), value.__self__
        if kind is list:
            return "list", *value
        if kind in (dict, MappingProxyType):
            return "dict", *value.items()
        if isinstance(value, set | frozenset):
            members = () if self._for_sorting else value
            return kind, *sorted(members, key=lambda e: _Walk(self._packages, True).digest(e))
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, staticmethod | classmethod):
            return kind, value.__func__
        return self._instance(value)

    def _class(self, kind: type) -> tuple[object, ...]:
        if not self._is_own_class(kind):
            return _library_name(kind.__module__, kind.__qualname__)
        members = [  # Python adds special members as it goes, but none of those is a method
            (name, each)
            for name, each in vars(kind).items()
            if not _is_special(name) or isinstance(each, FunctionType | staticmethod | classmethod)
        ]
        module = sys.modules.get(kind.__module__)
        return kind.__name__, kind.__bases__, _source(vars(module) if module else {}), *members

    def _module(self, module: ModuleType) -> tuple[object, ...]:
        namespace = vars(module)
        if not self._is_own(module.__name__, namespace.get("__file__")):
            return _library_name(module.__name__, "")
        self._unvisited.append({k: v for k, v in namespace.items() if not _is_special(k)})
        return (_source(namespace),)

    def _function(self, function: FunctionType) -> tuple[object, ...]:
        namespace, closure = function.__globals__, []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                closure.append(cell.cell_contents)
        if not self._is_own(namespace.get("__name__"), namespace.get("__file__")):
            known_as = _library_name(namespace.get("__name__"), function.__qualname__)
            return known_as, vars(function).get("__wrapped__", closure)
        used: dict[str, object] = {}
        steps = list(_instructions(function.__code__))
        for n, step in enumerate(steps):
            name = step.argval
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and not _is_special(name):
                used[name] = namespace.get(name)
            elif step.opname == "IMPORT_NAME":  # after the constants that are its two arguments
                module = "." * steps[n - 2].argval + name
                used[f"import {n}"] = self._imported(module, steps[n - 1].argval, namespace)
        defaults = function.__defaults__, function.__kwdefaults__
        return function.__code__, defaults, closure, vars(function), used, _source(namespace)

    def _imported(self, name: str, members: Any, namespace: dict[str, Any]) -> object:
        """The user's modules that a function imports when it runs. A library stays unloaded."""
        with suppress(Exception):  # the function will report that, if it ever gets there
            name = importlib.util.resolve_name(name, namespace.get("__package__"))
            found = importlib.util.find_spec(_package(name))
            folders = found and found.submodule_search_locations
            if found and self._is_own(name, found.origin or next(iter(folders or ()), None)):
                return importlib.__import__(name), importlib.__import__(name, fromlist=members)
        return None

    def _instance(self, value: Any) -> tuple[object, ...]:
        kind, torch = type(value), sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):  # its pickle holds an address
            data = value.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8)
            return str(value.dtype), tuple(value.shape), data.numpy()
        algorithms = sys.modules.get("stable_baselines3.common.base_class")
        if algorithms and isinstance(value, algorithms.BaseAlgorithm):  # without its training state
            scales = getattr(value.get_vec_normalize_env(), "obs_rms", None)
            network = value.policy_class, value.policy_kwargs, dict(value.policy.state_dict())
            return kind, *network, scales
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, value.tobytes()
        if isinstance(value, np.random.BitGenerator):
            entropy = getattr(value.seed_seq, "entropy", None)
            if isinstance(entropy, int) and entropy > _UNSEEDED:
                return (kind,)
        if isinstance(value, cached_property):
            return kind, value.func
        wrapped = inspect.getattr_static(value, "__wrapped__", None)
        if wrapped is not None and not self._is_own_class(kind):
            return kind, value.__wrapped__  # a cache or a compiler, whose state comes and goes
        reduced: Any
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # it cannot be pickled, but its attributes can be read
            reduced = None, (), vars(value)
        if isinstance(reduced, str):
            return kind, reduced
        maker, arguments, state, items, pairs = [*reduced, None, None, None][:5]
        if type(state) is dict:
            state = {
                name: each
                for name, each in state.items()
                if not isinstance(inspect.getattr_static(kind, str(name), None), cached_property)
            } or None
        return kind, maker, arguments, state, list(items or ()), list(pairs or ())
