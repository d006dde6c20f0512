"""Notices, and undoes, what a call of a cell changes among the Python objects that it can reach.

An attribute counts as reached once the code found so far names it. So a cell that is a method of a
large model is not blamed for that model's trainer or data loader."""

import functools
import io
import pickle
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from operator import is_
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from seqfuse._scan.graph import Unfusable, names

_MOST_OBJECTS = 4000
_MOST_ITEMS = 64  # of a longer container, only the length is watched
_ABSENT = object()
_PLAIN = {int, float, bool, str, bytes, type(None), Tensor, nn.Parameter}
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_WATCHED = ("_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_CALLED_UNNAMED = names("forward __call__ __getattr__ __getitem__ __setitem__ __iter__")
_REACH_ANY = names("getattr vars __dict__ _modules children modules named_children named_modules")
_LIBRARIES = ("torch", "seqfuse", "builtins", "abc", "typing", "logging", "threading", "numpy")


def _is_users(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] not in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _users_classes(kind: type) -> tuple[type, ...]:
    return tuple(filter(_is_users, kind.__mro__))


@functools.lru_cache(maxsize=1024)
def _has_stock_code(kind: type) -> bool:
    """That is not read here, and may call any of a module's children."""
    return any(c is not nn.Module and c.__module__.startswith("torch.") for c in kind.__mro__)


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
        self._names = set(_CALLED_UNNAMED)
        self._unnamed: dict[str, list[object]] = defaultdict(list)
        found = [cell]
        seen: set[int] = set()
        for item in found:  # which grows
            if type(item) not in _PLAIN and id(item) not in seen and len(seen) < _MOST_OBJECTS:
                seen.add(id(item))
                self._visit(item, found)

    def _visit(self, item: Any, found: list[object]) -> None:
        kind: type = type(item)
        if isinstance(item, (dict, list, set, deque)):
            if len(item) > _MOST_ITEMS:
                self._lengths.append((item, len(item)))
            else:
                self._copies.append((item, dict(item) if isinstance(item, dict) else list(item)))
                found += item.values() if isinstance(item, dict) else item
        elif isinstance(item, nn.Module):
            attributes = vars(item)
            self._copies.append((attributes, attributes.copy()))
            found += filter(None, map(attributes.get, _WATCHED))
            found += _users_classes(kind)
            own = [(name, attributes[name]) for name in attributes.keys() - _OF_EVERY_MODULE]
            if _has_stock_code(kind):
                found += [item._modules or None, *(value for _, value in own)]
            else:
                self._copies.append((item._modules, dict(item._modules)))
                self._offer([*own, *item._modules.items()], found)
        elif isinstance(item, FunctionType):
            if _is_users(item) and item.__name__ != "__init__":
                self._visit_function(item, found)
        elif isinstance(item, tuple):
            found += item[:_MOST_ITEMS]
        elif isinstance(item, type):
            if _is_users(item):
                self._copies.append((item, dict(vars(item))))
                self._offer(vars(item).items(), found)
        elif isinstance(item, (property, staticmethod, classmethod)):
            found.append(item.fget if isinstance(item, property) else item.__func__)
        elif isinstance(item, (MethodType, BuiltinMethodType)):
            found += (item.__self__, getattr(item, "__func__", None))
        elif isinstance(item, functools.partial):
            found += (item.func, item.args, item.keywords)
        elif not self._visit_generator(item) and not isinstance(item, (Tensor, ModuleType)):
            if isinstance(item, Iterator) and not isinstance(item, io.IOBase):
                raise Unfusable("can reach an iterator outside itself")
            if _is_users(kind) and hasattr(item, "__dict__"):
                self._copies.append((vars(item), vars(item).copy()))
                found += _users_classes(kind)
                self._offer(vars(item).items(), found)

    def _offer(self, attributes: Iterable[tuple[str, object]], found: list[object]) -> None:
        reaches_any = not self._names.isdisjoint(_REACH_ANY)
        for name, value in attributes:
            (found if reaches_any or name in self._names else self._unnamed[name]).append(value)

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
        space, named = function.__globals__, _names_in(function.__code__)
        self._names |= named
        for name in list(self._unnamed) if named & _REACH_ANY else self._unnamed.keys() & named:
            found += self._unnamed.pop(name)
        for name in space.keys() & named:
            self._globals.append((space, name, value := space[name]))
            found.append(value)
            if "random" in named and isinstance(value, ModuleType) and value.__name__ == "numpy":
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
