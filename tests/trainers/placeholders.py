"""Stand-ins for libraries that a trainer imports and that need a GPU or belong to the engine."""

import importlib.machinery
import sys
from contextlib import contextmanager
from unittest.mock import MagicMock


class _Module(MagicMock):
    __path__, __version__ = (), "0.0.0"

    def __mro_entries__(self, bases):
        return (type("Placeholder", (), {}),)

    def __or__(self, other):  # in annotations
        return self

    __ror__ = __or__


class _Finder:
    def __init__(self, packages):
        self.packages = packages

    def covers(self, name):
        return any(f"{name}.".startswith(f"{package}.") for package in self.packages)

    def find_spec(self, name, path=None, target=None):
        return importlib.machinery.ModuleSpec(name, self) if self.covers(name) else None

    def create_module(self, spec):
        return _Module(name=spec.name)

    def exec_module(self, module):
        pass


@contextmanager
def standing_in(packages):
    """Inside the block these packages, a string of names, import with all their submodules."""
    finder = _Finder(packages.split())
    before = {name: sys.modules.pop(name) for name in list(sys.modules) if finder.covers(name)}
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in [name for name in sys.modules if finder.covers(name)]:
            del sys.modules[name]
        sys.modules.update(before)
