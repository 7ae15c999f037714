"""The CUDA kernels of Megatron's Mamba and gated delta net layers, as plain recurrences in torch.

The layers around them are Megatron's own. These say nothing about the real kernels' rounding.

Shapes: b batch, s tokens, c channels, w window, h heads, g groups, p value size, n key size.
"""

import sys
import types

import torch
import torch.nn.functional as F


def _sequences(x, cu_seqlens=None):
    """[b or 1, s]: the number of each token's sequence within its row."""
    places = torch.arange(x.shape[1])[None]
    return places * 0 if cu_seqlens is None else torch.bucketize(places, cu_seqlens, right=True)


def _convolve(x, weight, bias, sequences):
    """SiLU of a causal convolution of each channel. `x` [b, s, c] and `weight` [c, w]."""
    total, length = 0 if bias is None else bias, x.shape[1]
    for lag, tap in enumerate(weight.flip(1).T):
        same = F.pad(sequences, (lag, 0), value=-1)[:, :length] == sequences
        total = total + tap * F.pad(x, (0, 0, lag, 0))[:, :length] * same[..., None]
    return F.silu(total)


def _recur(query, key, value, log_decay, sequences, overwrite=None):
    """[b, s, h, p]. Each token decays the state [b, h, n, p], writes to it, and then reads it.

    With `overwrite` [b, s, h], it moves what its key holds towards its value by that share.
    """
    continues = sequences.diff(prepend=sequences[:, :1]) == 0
    decay = log_decay.exp() * continues[..., None]
    state, outputs = 0 * key[:, 0, :, :, None] * value[:, 0, :, None], []
    for t, (q, k, v, kept) in enumerate(
        zip(*(x.unbind(1) for x in (query, key, value, decay)), strict=True)
    ):
        state = state * kept[..., None, None]
        if overwrite is not None:
            v = overwrite[:, t, :, None] * (v - (k[..., None] * state).sum(2))
        state = state + k[..., None] * v[:, :, None]
        outputs.append((q[..., None] * state).sum(2))
    return torch.stack(outputs, dim=1)


def mamba_scan(projected, weight, bias, dt_bias, A, D, *, headdim, ngroups, seq_idx, **tuning):
    """[b, s, h * p]: Mamba-2's convolution, scan and gate. `A`, `D` and `dt_bias` are [h]."""
    heads, sequences = len(A), _sequences(projected) if seq_idx is None else seq_idx
    gate, mixed, dt = projected.split([heads * headdim, len(weight), heads], dim=2)
    x, both = _convolve(mixed, weight, bias, sequences).tensor_split([heads * headdim], dim=2)
    x, dt = x.unflatten(2, (heads, headdim)), F.softplus(dt + dt_bias)
    B, C = both.unflatten(2, (2, ngroups, -1)).repeat_interleave(heads // ngroups, 3).unbind(2)
    y = _recur(C, B, x * dt[..., None], dt * A, sequences) + D[:, None] * x
    return y.flatten(2) * F.silu(gate)


class GroupNorm(torch.nn.Module):
    """An RMS norm over each group of channels. In training the scan has applied the gate."""

    def __init__(self, size, eps, group_size, norm_before_gate, **placement):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(size, **placement))
        self.eps, self.group_size = eps, group_size

    def forward(self, x):
        groups = x.unflatten(-1, (-1, self.group_size))
        return F.rms_norm(groups, [self.group_size], eps=self.eps).flatten(-2) * self.weight


def short_convolution(x, weight, bias, cu_seqlens, **unused):
    return _convolve(x, weight, bias, _sequences(x, cu_seqlens)), None


def l2norm(x):
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def delta_rule(q, k, v, g, beta, cu_seqlens=None, **unused):
    """`q` and `k` [b, s, h, n], `v` [b, s, h, p], the log-decay `g` and `beta` [b, s, h]."""
    return _recur(q / q.shape[-1] ** 0.5, k, v, g, _sequences(q, cu_seqlens), beta), None


def zigzag_indices(cu_seqlens, total, cp_size, cp_rank):
    """[total / cp_size]: the tokens of a packed row that one CP rank holds."""
    sequences = torch.arange(total).split(cu_seqlens.diff().tolist())
    pieces = [sequence.chunk(2 * cp_size) for sequence in sequences]
    return torch.cat([parts[i] for parts in pieces for i in (cp_rank, -1 - cp_rank)])


class Linear(torch.nn.Linear):
    """Transformer Engine's linear layer with the whole weight on each TP rank."""

    def __init__(self, inputs, outputs, *, config, bias, **unused):
        super().__init__(inputs, outputs, bias)
        for parameter in self.parameters():
            parameter.sequence_parallel = config.sequence_parallel

    def forward(self, x):
        return super().forward(x), None


_NAMES = {
    "ssm.mamba_mixer": dict(
        HAVE_MAMBA_SSM=True,
        ExtendedRMSNorm=GroupNorm,
        mamba_split_conv1d_scan_combined=mamba_scan,
        is_mamba_min_version=lambda _: True,
        is_causal_conv1d_min_version=lambda _: True,
    ),
    "ssm.mamba_context_parallel": dict(
        tex=types.SimpleNamespace(thd_get_partitioned_indices=zigzag_indices),
        is_te_min_version=lambda _: True,
    ),
    "ssm.gated_delta_net": dict(
        HAVE_FLA=True,
        causal_conv1d=short_convolution,
        l2norm=l2norm,
        chunk_gated_delta_rule=delta_rule,
    ),
    "transformer.moe.moe_layer": dict(HAVE_TE=True, TELinear=Linear),
}


def stand_in():
    """Call it in a rank, so that no other test sees these names."""
    for name, module in list(sys.modules.items()):
        for prefix, names in _NAMES.items():
            if f"{name}.".startswith(f"megatron.core.{prefix}."):
                vars(module).update(names)
