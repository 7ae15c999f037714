"""For `VERL_USE_EXTERNAL_MODULES=verl_hook`, with this folder on the path."""

import megatron_moe_ext.integrations.verl  # noqa: F401
