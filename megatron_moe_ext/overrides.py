"""Reversible replacement of attributes on modules, classes and instances."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

_INHERITED = object()


class _Method(functools.partial[object]):
    """A wrapper on an instance. A copy or pickle of it is the method that it replaced."""

    stock: tuple[Callable[..., object], tuple[object, ...]]

    def __reduce__(self) -> Any:
        return self.stock


def beneath(function: object) -> object:
    """What an instance's method was before `Overrides` wrapped it."""
    while isinstance(function, _Method):
        function = vars(function)["__wrapped__"]
    return function


class Overrides:
    """A set of replacements that come off together. Copies of an instance do not get them."""

    def __init__(self) -> None:
        self._active = True
        # By the owner's id: the owner, and for each name what was there and what replaced it.
        self._owners: dict[int, tuple[object, list[tuple[str, object, object]]]] = {}

    def wrap(self, owner: object, name: str, wrapper: Callable[..., object]) -> None:
        """Turn `owner.name(...)` into `wrapper(original, ...)`."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: object, **kwargs: object) -> object:
            if self._active:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        if inspect.isclass(owner) or inspect.ismodule(owner):
            return self.set(owner, name, replacement)
        # For classes that copy their __dict__ without __getstate__, as parametrized modules do.
        method = _Method(replacement)
        functools.update_wrapper(method, original, updated=())
        own = name in vars(owner)
        method.stock = (operator.getitem, ([original], 0)) if own else (getattr, (owner, name))
        self.set(owner, name, method)

    def set(self, owner: object, name: str, value: object) -> None:
        if id(owner) not in self._owners:
            self._owners[id(owner)] = owner, []
            if hasattr(owner, "__setstate__") and not inspect.isclass(owner):
                self.wrap(owner, "__getstate__", lambda get: self._stock(owner, dict(get())))
        self._owners[id(owner)][1].append((name, vars(owner).get(name, _INHERITED), value))
        setattr(owner, name, value)

    def _stock(self, owner: object, state: dict[str, object]) -> dict[str, object]:
        """Take the replacements out of `state`, a copy of the owner's attributes."""
        for name, before, ours in reversed(self._owners[id(owner)][1]):
            # If someone has wrapped it since, ours stays underneath and only passes calls on.
            if state.get(name) is ours:
                state[name] = before
        return {name: value for name, value in state.items() if value is not _INHERITED}

    def undo(self) -> None:
        self._active = False
        for owner, changes in self._owners.values():
            stock = self._stock(owner, dict(vars(owner)))
            for name in {name for name, _, _ in changes} & vars(owner).keys():
                if name in stock:
                    setattr(owner, name, stock[name])
                else:
                    delattr(owner, name)
        self._owners.clear()
