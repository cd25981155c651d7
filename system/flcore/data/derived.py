"""What is shared by data whose clients are drawn from (seed, client) when they are loaded."""

import numpy as np

from flcore.data.settings import DEFAULT_TRAIN_SHARE, Settings
from flcore.data.splitting import TEST, VALIDATION


def stream(settings: Settings, *key: int) -> np.random.RandomState:
    """NumPy may change what a `Generator` draws, but not this: a partition's hash stays true."""
    return np.random.RandomState(np.random.PCG64(np.random.SeedSequence(settings.seed, spawn_key=key)))


def split_sizes(totals: np.ndarray, split: int, settings: Settings) -> np.ndarray:
    """How many of each client's samples are in the split, rounded as `held_out` does."""

    def kept(sizes: np.ndarray, share: float) -> np.ndarray:
        return np.maximum(np.minimum(np.floor(sizes * share + 1e-9), sizes - 1), 1).astype(np.int64)

    not_tested = kept(totals, settings.train_share or DEFAULT_TRAIN_SHARE)
    if split == TEST:
        return totals - not_tested
    trained = kept(not_tested, 1 - settings.validation_share) if settings.validation_share else not_tested
    return not_tested - trained if split == VALIDATION else trained
