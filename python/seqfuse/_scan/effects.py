"""Notices, and undoes, what a call of a cell changes among the Python objects that it can reach."""

import functools
import io
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator
from operator import is_
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from seqfuse._scan.graph import Unfusable

_MOST_OBJECTS = 4000
_MOST_ITEMS = 64  # of a longer container, only the length is watched
_ABSENT = object()
_PLAIN = {int, float, bool, str, bytes, type(None), Tensor, nn.Parameter}
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_WATCHED = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_LIBRARIES = ("torch", "seqfuse", "builtins", "abc", "typing", "logging", "threading", "numpy")


def _is_users(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] not in _LIBRARIES


def _users_classes(item: object) -> Iterator[type]:
    return filter(_is_users, type(item).__mro__)


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = [_names_in(item) for item in code.co_consts if isinstance(item, CodeType)]
    return frozenset(code.co_names).union(*inner)


def _contents(variable: CellType) -> object:
    try:
        return variable.cell_contents
    except ValueError:
        return _ABSENT


class Snapshot:
    def __init__(self, cell: object) -> None:
        self._copies: list[tuple[Any, Any]] = []
        self._lengths: list[tuple[Any, int]] = []
        self._variables: list[tuple[CellType, object]] = []
        self._globals: list[tuple[dict[str, Any], str, object]] = []
        self._generators: list[tuple[Callable[[], Any], Callable[[Any], None], Any]] = []
        found = [cell]
        seen: set[int] = set()
        for item in found:  # which grows
            if type(item) not in _PLAIN and id(item) not in seen and len(seen) < _MOST_OBJECTS:
                seen.add(id(item))
                self._visit(item, found)

    def _visit(self, item: Any, found: list[object]) -> None:
        if isinstance(item, (dict, list, set, deque)):
            if len(item) > _MOST_ITEMS:
                self._lengths.append((item, len(item)))
            else:
                self._copies.append((item, dict(item) if isinstance(item, dict) else list(item)))
                found += item.values() if isinstance(item, dict) else item
        elif isinstance(item, nn.Module):
            attributes = vars(item)
            self._copies.append((attributes, attributes.copy()))
            found += [attributes[name] for name in attributes.keys() - _OF_EVERY_MODULE]
            found += filter(None, map(attributes.get, _WATCHED))
            found += _users_classes(item)
        elif isinstance(item, FunctionType):
            if _is_users(item) and item.__name__ != "__init__":
                self._visit_function(item, found)
        elif isinstance(item, tuple):
            found += item[:_MOST_ITEMS]
        elif isinstance(item, type):
            if _is_users(item):
                self._copies.append((item, dict(vars(item))))
                found += [value for name, value in vars(item).items() if name[:2] != "__"]
                found.append(vars(item).get("__call__"))
        elif isinstance(item, (MethodType, BuiltinMethodType)):
            found += (item.__self__, getattr(item, "__func__", None))
        elif isinstance(item, functools.partial):
            found += (item.func, item.args, item.keywords)
        elif not self._visit_generator(item) and not isinstance(item, (Tensor, ModuleType)):
            if isinstance(item, Iterator) and not isinstance(item, io.IOBase):
                raise Unfusable("can reach an iterator outside itself")
            if _is_users(type(item)) and hasattr(item, "__dict__"):
                found += (vars(item), *_users_classes(item))

    def _visit_generator(self, item: Any) -> bool:
        """Of random numbers, but not PyTorch's."""
        kind = item.__name__ if isinstance(item, ModuleType) else type(item).__module__
        if item is random or type(item) is random.Random:
            read, write = item.getstate, item.setstate
        elif kind.startswith("numpy.random") and hasattr(item, "get_state"):
            read, write = item.get_state, item.set_state
        elif kind.startswith("numpy.random") and hasattr(item, "bit_generator"):
            read = functools.partial(getattr, item.bit_generator, "state")
            write = functools.partial(setattr, item.bit_generator, "state")
        else:
            return False
        self._generators.append((read, write, read()))
        return True

    def _visit_function(self, function: FunctionType, found: list[object]) -> None:
        for variable in function.__closure__ or ():
            self._variables.append((variable, value := _contents(variable)))
            found.append(value)
        space, names = function.__globals__, _names_in(function.__code__)
        for name in space.keys() & names:
            self._globals.append((space, name, value := space[name]))
            found.append(value)
            if "random" in names and isinstance(value, ModuleType) and value.__name__ == "numpy":
                found.append(value.random)
        found += (function.__defaults__, vars(function) or None)

    def undo(self) -> bool:
        """Returns whether anything had changed."""
        changed = False
        for owner, copy in self._copies:
            now: Any = vars(owner) if isinstance(owner, type) else owner
            pairs = (now.values(), copy.values()) if type(copy) is dict else (now, copy)
            if len(now) != len(copy) or not all(map(is_, *pairs)):
                changed = True
                _restore(owner, copy)
        for container, length in self._lengths:
            changed |= len(container) != length
            if isinstance(container, list):
                del container[length:]
        for variable, value in self._variables:
            if _contents(variable) is not value:
                changed, variable.cell_contents = True, value
        for space, name, value in self._globals:
            if space.get(name) is not value:
                changed, space[name] = True, value
        for read, write, state in self._generators:
            if pickle.dumps(read()) != pickle.dumps(state):  # which compares arrays too
                changed = True
                write(state)
        return changed


def _restore(owner: Any, copy: Any) -> None:
    if isinstance(owner, type):
        for name, value in copy.items():
            if vars(owner).get(name) is not value:
                setattr(owner, name, value)
    else:
        owner.clear()
        (owner.update if isinstance(owner, (dict, set)) else owner.extend)(copy)
