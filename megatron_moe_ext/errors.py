"""The one exception and the one warning that this package raises at its users."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager


class MoeExtError(ValueError):
    """Bad input or an unsupported setting. The message names the cause and the remedy.

    Where torch or Megatron is needed and not installed, it is also an `ImportError`.
    """

    def __str__(self) -> str:
        # Messages quote their input, which can be of any length. They end with the remedy.
        text = super().__str__()
        return text if len(text) <= 1900 else f"{text[:900]} [...] {text[-900:]}"


class MoeExtWarning(UserWarning):
    """The category of all the plugin's warnings: what deserves a look but does not stop the job."""


class _NotInstalled(MoeExtError, ImportError):
    pass


@contextmanager
def explaining_imports() -> Iterator[None]:
    """Installing this package brings neither torch nor Megatron. Say how to get them."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "megatron", "megatron.core"):
            raise
        raise _NotInstalled(
            f"This needs {'torch' if error.name == 'torch' else 'megatron-core'}, which is not "
            "installed. Use your trainer's environment, or run: pip install \"megatron-core>=0.16,"
            '<0.22" "torch>=2.6"'
        ) from None


def require_megatron() -> None:
    """Without importing it, which takes seconds."""
    with explaining_imports():
        for name in ("torch", "megatron.core"):
            if importlib.util.find_spec(name) is None:
                raise ModuleNotFoundError(name=name)


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Put the file, record or variable in front of the errors raised inside."""
    try:
        yield
    except MoeExtError as error:
        raise MoeExtError(f"{source}: {error}") from None
    except RecursionError:
        raise MoeExtError(f"{source}: it is nested too deeply. Pass it unchanged.") from None
