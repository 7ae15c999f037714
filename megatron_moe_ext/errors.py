"""The one exception and the one warning that this package raises at its users."""

from collections.abc import Iterator
from contextlib import contextmanager


class MoeExtError(ValueError):
    """Bad input or an unsupported setting. The message names the cause and the remedy."""

    def __str__(self) -> str:
        # Messages quote their input, which can be of any length. They end with the remedy.
        text = super().__str__()
        return text if len(text) <= 1900 else f"{text[:900]} [...] {text[-900:]}"


class MoeExtWarning(UserWarning):
    """Something that deserves a look but does not stop the job."""


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Put the file, record or variable in front of the errors raised inside."""
    try:
        yield
    except MoeExtError as error:
        raise MoeExtError(f"{source}: {error}") from None
    except RecursionError:
        raise MoeExtError(f"{source}: it is nested too deeply. Pass it unchanged.") from None
