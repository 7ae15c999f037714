"""Hooking into a trainer's code, and noticing when that code has changed."""

import configparser
import fnmatch
import functools
import importlib.machinery
import importlib.util
import inspect
import operator
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import wrapt

import megatron_moe_ext as ext

Call = Callable[..., Any]
# The hooks that have not run yet: each one's trainer, and whether it must by the first update.
_unreached: dict[str, tuple["Trainer", Callable[[], bool]]] = {}


def _reach(target: str) -> None:
    """Ray may send a hook to its workers by value, but sends this function by name."""
    _unreached.pop(target, None)


def _require_reached(stock: Call, _: object, args: Any, kwargs: Any) -> Any:
    """A trainer that goes around a hook would train on with no replay and no error."""
    for target, (trainer, due) in _unreached.items():
        if due():
            raise trainer.moved(f"the first step never called {target.replace(':', '.')}")
    _unreached.clear()
    return stock(*args, **kwargs)


@wrapt.when_imported("megatron.core.optimizer.optimizer")
def _watch(optimizers: Any) -> None:
    wrapt.wrap_function_wrapper(optimizers, "ChainedOptimizer.step", _require_reached)


@dataclass(frozen=True)
class Trainer:
    """A target is `"module:attribute.path"`. It is checked when the trainer imports its module."""

    name: str
    written_for: str
    facts: Mapping[str, str]  # its section of registry.ini

    @classmethod
    def registered(cls, key: str) -> "Trainer":
        registry = configparser.ConfigParser()
        registry.read(Path(__file__).with_name("registry.ini"))
        return cls(registry[key]["name"], registry[key]["written_for"], registry[key])

    def fact(self, key: str) -> str:
        return " ".join(self.facts[key].split())

    def moved(self, change: str) -> ext.MoeExtError:
        return ext.MoeExtError(
            f"megatron-moe-ext is written for {self.name} {self.written_for}, and in this "
            f"{self.name} {change}. Install that version, or run without the integration."
        )

    def refuse(self, setting: str, reason: str, remedy: str = "Turn it off") -> ext.MoeExtError:
        return ext.MoeExtError(
            f"megatron-moe-ext cannot follow {self.name}'s {setting}: {reason}. {remedy}, or run "
            "without the integration."
        )

    def on(self, target: str, use: Callable[[Any], object] = lambda found: None) -> None:
        """Require the target, and call `use` with it."""
        module, _, path = target.partition(":")

        def imported(found: Any) -> None:
            try:
                found = operator.attrgetter(path)(found) if path else found
            except AttributeError:
                raise self.moved(f"{module}.{path} is gone") from None
            use(found)

        # A hook on a module that no longer exists would wait for ever, with no error.
        wrapt.register_post_import_hook(lambda _: self._find(module), module.split(".")[0])
        wrapt.register_post_import_hook(imported, module)

    def _find(self, module: str) -> None:
        """Look for its file without importing the packages on the way."""
        package, first, *parts = module.split(".")
        spec = importlib.util.find_spec(f"{package}.{first}")
        folders = list(spec.submodule_search_locations or []) if spec else []
        for part in parts:
            spec = importlib.machinery.PathFinder.find_spec(part, folders)
            folders = [os.path.join(folder, part) for folder in folders]
        if spec is None:
            raise self.moved(f"the module {module} is gone")

    def around(self, target: str, due: Callable[[], bool] = lambda: True) -> Callable[[Call], Call]:
        """Decorates `wrapper(stock, ...)`, which gets the target's arguments that it names.

        `stock(**changes)` makes the original call, with these arguments changed. If `due()`
        holds at the first update, the target must have been called.
        """
        module, _, path = target.partition(":")

        def install(wrapper: Call, found: Call) -> None:
            # Ray adds a parameter to what an actor's methods say of themselves.
            given = inspect.signature(found).parameters.values()
            signature = inspect.Signature([p for p in given if p.name != "_ray_trace_ctx"])
            _, *names = inspect.signature(wrapper).parameters
            taken, known = " ".join(signature.parameters), self.fact(f"signature.{path}")
            if not fnmatch.fnmatchcase(taken, known):
                raise self.moved(f"{module}.{path} takes ({taken}) in place of ({known})")
            _unreached[target] = self, due

            @functools.wraps(found)
            def replacement(*args: Any, **kwargs: Any) -> Any:
                _reach(target)
                call = signature.bind(*args, **kwargs)
                call.apply_defaults()

                def stock(**changes: Any) -> Any:
                    call.arguments.update(changes)
                    return found(*call.args, **call.kwargs)

                return wrapper(stock, *(call.arguments[name] for name in names))

            owner, name, _ = wrapt.resolve_path(sys.modules[module], path)
            # Ray gives an actor a subclass with its own copy of every method.
            for kind in [owner, *(owner.__subclasses__() if inspect.isclass(owner) else [])]:
                if kind is owner or inspect.unwrap(getattr(kind, name)) is inspect.unwrap(found):
                    setattr(kind, name, replacement)

        def decorate(wrapper: Call) -> Call:
            self.on(target, functools.partial(install, wrapper))
            return wrapper

        return decorate


def seldom() -> bool:
    """For a hook that a first step need not reach."""
    return False


def on_last_stage() -> bool:
    from megatron.core import parallel_state

    return bool(parallel_state.is_pipeline_last_stage(ignore_virtual=True))
