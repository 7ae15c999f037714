"""Lets each rank of an unmodified `pretrain_gpt.py` run with no GPU."""

import os
import sys


def adapt():
    # The installed megatron.core has its dataset helpers built, and the checkout's does not.
    from tests.support import ranks  # noqa: F401

    sys.path.append(os.environ["MEGATRON_LM"])
    from unittest import mock

    import torch

    from tests.trainers.megatron_on_cpu import initialize

    # These make the process groups and the random streams only if they count a GPU.
    for name in ("_initialize_distributed", "_set_random_seed"):
        function = mock.patch.object(initialize, "torch", torch)(getattr(initialize, name))
        setattr(initialize, name, mock.patch("torch.cuda.device_count", lambda: 1)(function))


if "LOCAL_RANK" in os.environ:
    adapt()
