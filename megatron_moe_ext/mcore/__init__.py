"""The plugin: the only code that touches Megatron's internals."""

# First, so that a hook on Megatron's import never finds one of these modules half loaded.
import megatron.core  # noqa: F401
