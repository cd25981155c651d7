"""Depthwise convolution. On a CPU, oneDNN's backward pass is quick only undilated and up to three taps wide.

Other kernels take ten to ninety times as long as their forward pass, so their gradients are put in that form.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_input, conv2d_weight

from flcore.models.layers.eager import is_eager_cpu, is_full_precision


class Depthwise(nn.Conv2d):
    """Padded to keep the size. The kernel is 3 or 5; stride and dilation are 1 or 2."""

    def __init__(self, channels: int, kernel: int, stride: int, dilation: int) -> None:
        padding = dilation * (kernel // 2)
        super().__init__(channels, channels, kernel, stride, padding, dilation, groups=channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        stride, dilation = self.stride[0], self.dilation[0]
        if not (is_eager_cpu(x) and is_full_precision(x)) or (self.kernel_size[0], dilation) == (3, 1):
            return super().forward(x)
        if stride == dilation == 2:  # Every tap falls on an even pixel.
            x, stride, dilation = every_other(x), 1, 1
        y: Tensor = _Convolution.apply(x, self.weight, stride, dilation)
        return y


def every_other(x: Tensor, start: int = 0) -> Tensor:
    """`x[:, :, start::2, start::2]`, sliced so that it and its gradient are channels-last."""
    return x.permute(0, 2, 3, 1)[:, start::2, start::2].contiguous().permute(0, 3, 1, 2)


def with_even_sides(x: Tensor) -> Tensor:
    rows, columns = x.shape[2] % 2, x.shape[3] % 2
    return functional.pad(x, (0, columns, 0, rows)) if rows or columns else x


def _convolve(x: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
    padding = dilation * (weight.shape[-1] // 2)
    return functional.conv2d(x, weight, None, stride, padding, dilation, len(weight))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.steps = stride, dilation
        return _convolve(x, weight, stride, dilation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (stride, dilation) = ctx.saved_tensors, ctx.steps
        channels, kernel = len(weight), weight.shape[-1]
        at_x = at_weight = None
        if ctx.needs_input_grad[0] and stride == 1:
            at_x = _convolve(grad, weight.flip(2, 3), 1, dilation)
        elif ctx.needs_input_grad[0]:
            at_x = conv2d_input(x.shape, weight, grad, stride, kernel // 2, groups=channels)
        if ctx.needs_input_grad[1]:
            if dilation == 2:
                x, grad = _four_phases(x), _four_phases(grad)
            at_weight = _weight_gradient(x, grad, kernel, stride)
        return at_x, at_weight, None, None


def _four_phases(x: Tensor) -> Tensor:
    """Even and odd rows and columns as images of their own, on which a dilated kernel is a plain one."""
    x = with_even_sides(x)
    batch, channels, height, width = x.shape
    phases = x.reshape(batch, channels, height // 2, 2, width // 2, 2).permute(0, 3, 5, 2, 4, 1)
    return phases.reshape(4 * batch, height // 2, width // 2, channels).permute(0, 3, 1, 2)


def _weight_gradient(x: Tensor, grad: Tensor, kernel: int, stride: int) -> Tensor:
    channels = x.shape[1]
    shape = (channels, 1, kernel, 3)
    if kernel == 3:
        return conv2d_weight(x, shape, grad, stride, 1, groups=channels)
    left, right = (
        conv2d_weight(functional.pad(x, margins), shape, grad, stride, (2, 0), groups=channels)
        for margins in ((2, 0), (0, 2))
    )
    return torch.cat([left, right[..., 1:]], -1)  # Both hold the middle column.
