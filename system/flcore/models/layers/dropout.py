"""Dropout that takes two choices from each 64-bit random number. PyTorch's spends a whole one on each."""

import torch
from torch import Tensor, nn

from flcore.models.layers.eager import is_eager_cpu

_FEWEST_VALUES = 2048


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        count = x.numel()
        if not (self.training and 0 < self.p < 1 and count >= _FEWEST_VALUES and is_eager_cpu(x)):
            return super().forward(x)
        words = torch.empty((count + 1) // 2, dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int32)[:count].view(x.shape)
        return x * draws.ge_(int(self.p * 2**32) - 2**31).to(x.dtype).div_(1 - self.p)
