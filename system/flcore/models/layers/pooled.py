"""A convolution, 2x2 max pooling, a bias and ReLU as one node of the graph.

In a step on ten small images, the views and nodes between these cost a fifth of the time. Activations stay as
(height, width, samples, channels), which pooling takes for one channels-last image.
"""

from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from flcore.models.layers.conv_gradients import differentiable_gradients
from flcore.models.layers.eager import untracked

_aten = torch.ops.aten


def convolve(algorithm: ModuleType, x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    """`algorithm` is the module `winograd` or, if `x` needs no gradient, `patchwise`."""
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad or bias.requires_grad):
        return _Block.apply(x, weight, bias, algorithm, padding)
    return without_indices(algorithm.forward(x, weight, padding)[0].permute(2, 3, 0, 1), bias)


def without_indices(y: Tensor, bias: Tensor) -> Tensor:
    """Pooling, bias and ReLU for scoring. PyTorch's pooling would record where each maximum was."""
    height, width = y.shape[2:]
    rows = torch.maximum(y[:, :, : height - 1 : 2], y[:, :, 1::2])
    return torch.maximum(rows[..., : width - 1 : 2], rows[..., 1::2]).add_(bias.view(-1, 1, 1)).relu_()


def _as_one_image(images: Tensor, batch: int, channels: int, height: int, width: int) -> Tensor:
    depth = batch * channels
    return images.as_strided((1, depth, height, width), (height * width * depth, 1, width * depth, depth))


def _as_images(image: Tensor, batch: int, channels: int) -> Tensor:
    _, depth, height, width = image.shape
    return image.as_strided((batch, channels, height, width), (channels, 1, width * depth, depth))


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, algorithm: ModuleType, padding: int
    ) -> Tensor:
        with untracked():
            y, ctx.kept = algorithm.forward(x, weight, padding)
            height, width, batch, filters = y.shape
            image = _as_one_image(y.contiguous(), batch, filters, height, width)
            maxima, where = _aten.max_pool2d_with_indices.default(image, (2, 2))
            result = _as_images(maxima, batch, filters).add_(bias.view(-1, 1, 1)).relu_()
        ctx.save_for_backward(x, weight, image, where, result)
        ctx.algorithm, ctx.padding = algorithm, padding
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, image, where, result = ctx.saved_tensors
        (batch, filters, _, _), (_, _, height, width) = result.shape, image.shape
        is_differentiated = torch.is_grad_enabled()
        with nullcontext() if is_differentiated else untracked():
            if grad.stride() != result.stride():
                grad = torch.empty_like(result).copy_(grad)
            grad = _aten.threshold_backward.default(grad, result, 0)
            grad_bias = grad.sum((0, 2, 3))
            grad = _aten.max_pool2d_with_indices_backward.default(
                _as_one_image(grad, *result.shape), image, (2, 2), (2, 2), (0, 0), (1, 1), False, where
            )
            grad = grad.permute(0, 2, 3, 1).reshape(height, width, batch, filters)
            if is_differentiated:
                grads = differentiable_gradients(x, weight, grad.permute(2, 3, 0, 1), 1, ctx.padding)
            else:
                grads = ctx.algorithm.backward(x, weight, ctx.kept, grad, ctx.needs_input_grad[:2])
        return *grads, grad_bias, None, None
