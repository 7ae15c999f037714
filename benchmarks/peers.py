"""Other projects' code, fetched as wheels when a benchmark or a check needs it."""

import importlib
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

# Only the Python files are used, so one platform's wheel serves on every machine.
_PLATFORM = ["--python-version=3.12", "--only-binary=:all:"]
_PLATFORM += [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in range(17, 40)]


def unpacked(name: str, version: str, cache: Path) -> Path:
    """The folder with a wheel's files. It is fetched with pip unless `cache` has it."""
    folder = cache / f"{name}-{version}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", *_PLATFORM]
            subprocess.run([*download, "--dest", scratch, f"{name}=={version}"], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                files = [file for file in wheel.namelist() if ".so" not in Path(file).suffixes]
                wheel.extractall(Path(scratch) / "files", files)
            (Path(scratch) / "files").rename(folder)
    return folder


@contextmanager
def only_modules(root: Path, *names: str, mocked: tuple[str, ...] = ()) -> Iterator[list[Any]]:
    """Import `names` from the folder `root`, with mocks for the rest of their packages.

    An engine's top-level import needs a GPU stack that its planners and file loaders do not.
    `mocked` names further packages to replace.
    """
    finder = _MockFinder(root, names, {name.split(".")[0] for name in names + mocked})
    sys.meta_path.insert(0, finder)
    try:
        yield [importlib.import_module(name) for name in names]
    finally:
        sys.meta_path.remove(finder)
        for name in [name for name in sys.modules if name.split(".")[0] in finder.packages]:
            del sys.modules[name]


class _MockFinder:
    def __init__(self, root: Path, real: tuple[str, ...], packages: set[str]) -> None:
        self.root, self.real, self.packages = root, real, packages

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_real = any(f"{name}.".startswith(f"{real}.") for real in self.real)
        if is_real or name.split(".")[0] not in self.packages:
            return None
        spec = ModuleSpec(name, self)  # type: ignore[arg-type]
        spec.submodule_search_locations = [str(self.root.joinpath(*name.split(".")))]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        mock = MagicMock()
        vars(module)["__getattr__"] = lambda name: getattr(mock, name)
