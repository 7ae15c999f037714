"""The one exception and the one warning that this package raises at its users."""


class MoeExtError(ValueError):
    """Bad input or an unsupported setting. The message names the cause and the remedy."""


class MoeExtWarning(UserWarning):
    """Something that deserves a look but does not stop the job."""
