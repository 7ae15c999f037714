"""What the trainers ask about their GPU, beyond what `cpu.enable()` answers."""

from types import SimpleNamespace

import torch

torch._C._host_emptyCache = lambda: None
vars(torch.cuda).update(
    get_device_properties=lambda *_: SimpleNamespace(major=9, minor=0, total_memory=2**36),
    get_device_capability=lambda *_: (9, 0),
    get_device_name=lambda *_: "CPU",
    mem_get_info=lambda *_: (2**36, 2**36),
    device_memory_used=lambda *_: 0,
    memory_allocated=lambda *_: 0,
    memory_reserved=lambda *_: 0,
)
