"""How much memory this process may still use."""

import resource

import psutil

from tilewright.core.cgroups import memory_allowances


def available_memory() -> int:
    """The host's available bytes, within the limits of this process, and of its container or batch job."""
    limits = [int(psutil.virtual_memory().available), *memory_allowances()]
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        limits.append(max(address_space - psutil.Process().memory_info().vms, 0))
    return min(limits)
