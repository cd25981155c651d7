"""Kim's convolutional classifier (arXiv:1408.5882)."""

from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional

from flcore.data.spec import PADDING, DataSpec
from flcore.models.base import Model, ModelOptions, with_linear_head
from flcore.models.layers.dropout import Dropout
from flcore.models.layers.eager import is_eager_cpu
from flcore.models.text.words import draw_with_gain, word_vectors

_WINDOWS = (3, 4, 5)
_FILTERS = 100
_GAIN = 100


class _Phrases(nn.Module):
    """A window starts at each real token and sees zeros past the end of its text."""

    def __init__(self, spec: DataSpec, width: int) -> None:
        super().__init__()
        self.embedding = word_vectors(spec, width, _GAIN)
        convolutions = [nn.Conv1d(width, _FILTERS, window) for window in _WINDOWS]
        for convolution in convolutions:
            draw_with_gain(convolution.weight, _GAIN)
        self.convolutions = nn.ModuleList(convolutions)
        self.dropout = Dropout(0.8)

    def forward(self, tokens: Tensor) -> Tensor:
        is_real = (tokens != PADDING).unsqueeze(2)
        longer = functional.pad(tokens, (0, max(_WINDOWS) - 1), value=PADDING)
        convolve = self._by_word if is_eager_cpu(tokens) else self._by_position
        scores = torch.cat(convolve(longer, tokens.shape[1]), dim=2)
        return self.dropout((scores * is_real.to(scores.dtype)).amax(1).relu())

    def _vectors(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens) * (tokens != PADDING).unsqueeze(-1)

    def _by_position(self, tokens: Tensor, length: int) -> list[Tensor]:
        vectors = self._vectors(tokens).mT
        return [convolution(vectors)[..., :length].mT for convolution in self.convolutions]

    def _by_word(self, tokens: Tensor, length: int) -> list[Tensor]:
        """Multiplies each distinct word by each tap once; a window is then a sum of table rows."""
        words, rows = tokens.unique(return_inverse=True)
        vectors = self._vectors(words)
        scores = []
        for convolution in self.convolutions:
            assert isinstance(convolution, nn.Conv1d) and convolution.bias is not None
            taps = functional.linear(vectors, convolution.weight.permute(2, 0, 1).flatten(0, 1))
            shifted = (
                functional.embedding(rows[:, tap : tap + length], table)
                for tap, table in enumerate(taps.split(_FILTERS, dim=1))
            )
            scores.append(reduce(torch.add, shifted, convolution.bias))
        return scores


def text_cnn(spec: DataSpec, options: ModelOptions) -> Model:
    return with_linear_head(_Phrases(spec, options.feature_dim), _FILTERS * len(_WINDOWS), spec)
