"""How many workers this machine can take, and the settings that get the most from its cores."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from joblib import cpu_count
from threadpoolctl import threadpool_limits

from flcore.machine import available_memory, keep_freed_memory, release_freed_memory

_WORKER_BYTES = 600 * 2**20
_MODELS_A_WORKER = 8


def workers_that_fit(threads: int, model_bytes: int) -> int:
    # joblib's count honours CPU affinity and container quotas.
    by_memory = available_memory() // (_WORKER_BYTES + _MODELS_A_WORKER * model_bytes)
    return max(1, min(cpu_count() // threads, by_memory))


@contextmanager
def cpu_settings(threads: int, onednn: bool = True) -> Iterator[None]:
    """The same in the server's process and in every worker, or their sums would differ in the last bit."""
    keep_freed_memory()
    before, had_onednn = torch.get_num_threads(), torch.backends.mkldnn.enabled
    try:
        with threadpool_limits(threads, user_api="blas"):
            torch.set_num_threads(threads)
            setattr(torch.backends.mkldnn, "enabled", onednn and had_onednn)  # noqa: B010
            # A well-fitted model has vanishing gradients, and denormal numbers are many times slower.
            torch.set_flush_denormal(True)
            yield
    finally:
        release_freed_memory()
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)
        setattr(torch.backends.mkldnn, "enabled", had_onednn)  # noqa: B010
