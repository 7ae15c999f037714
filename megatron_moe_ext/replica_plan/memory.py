"""How the replicas' memory budget is divided between transfers and layers."""

from megatron_moe_ext.errors import MoeExtError

# With no room of their own: one that runs, and the next of a forward and an overlapped backward.
TRANSIENT_LAYERS = 3
_DEFAULT_BYTES = 2 * 10**9


def divide_budget(
    megabytes: int | None, nbytes: int, numel: int, spares: int, ranks: int
) -> tuple[int, int]:
    """For experts of this size: the replicas that one owner may have out, and the layers held."""
    # Transient weights, and one layer's gradients before and after packing.
    fixed = (TRANSIENT_LAYERS + 2) * spares * nbytes
    least = fixed + 2 * nbytes  # a replica that is out has weights leaving and a gradient arriving
    budget = max(_DEFAULT_BYTES, least) if megabytes is None else megabytes * 10**6
    if budget < least:
        raise MoeExtError(
            f"replica_memory_mb is {megabytes}, which is too small for {spares} spare slots of "
            f"{nbytes / 1e6:.1f} MB. Give at least {-(-least // 10**6)}."
        )
    out = min(max((budget * 3 // 4 - fixed) // (2 * nbytes), 1), spares * (ranks - 1))
    return out, (budget - fixed - 2 * out * nbytes) // (spares * (nbytes + 4 * numel))
