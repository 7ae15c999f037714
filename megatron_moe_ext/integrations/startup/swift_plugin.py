"""The file for ms-swift's `--external_plugins`."""

import megatron_moe_ext.integrations.swift  # noqa: F401
