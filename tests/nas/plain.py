"""DARTS networks as the paper describes them, in PyTorch's own layers, sharing no code with flcore's."""

import torch
from torch import nn
from torch.nn import functional

NAMES = ["none", "max_pool_3x3", "avg_pool_3x3", "skip_connect"]
NAMES += ["sep_conv_3x3", "sep_conv_5x5", "dil_conv_3x3", "dil_conv_5x5"]


class Zero(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.stride = stride

    def forward(self, x):
        return x[:, :, :: self.stride, :: self.stride] * 0


class Halve(nn.Module):
    def __init__(self, inputs, outputs, norm):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(inputs, outputs // 2, 1, 2, bias=False) for _ in range(2))
        self.norm = norm(outputs)

    def forward(self, x):
        x = x.relu()
        shifted = functional.pad(x, (0, 1, 0, 1))[:, :, 1:, 1:]
        return self.norm(torch.cat([self.convolutions[0](x), self.convolutions[1](shifted)], 1))


def operation(name, width, stride, norm, searching):
    def block(kernel, stride, dilation):
        padding = dilation * (kernel - 1) // 2
        depthwise = nn.Conv2d(width, width, kernel, stride, padding, dilation, width, bias=False)
        return [nn.ReLU(), depthwise, nn.Conv2d(width, width, 1, bias=False), norm(width)]

    after_pooling = [norm(width)] if searching else []
    match name.split("_")[0]:
        case "none":
            return Zero(stride)
        case "max":
            return nn.Sequential(nn.MaxPool2d(3, stride, 1), *after_pooling)
        case "avg":
            return nn.Sequential(nn.AvgPool2d(3, stride, 1, count_include_pad=False), *after_pooling)
        case "skip":
            return nn.Identity() if stride == 1 else Halve(width, width, norm)
        case "sep":
            return nn.Sequential(*block(int(name[-1]), stride, 1), *block(int(name[-1]), 1, 1))
    return nn.Sequential(*block(int(name[-1]), stride, 2))


class Plain(nn.Module):
    """A supernet; or, given `chosen`, the network with those (source, operation) edges for each node."""

    def __init__(self, spec, cells, width, nodes, chosen=None, groups=False):
        super().__init__()

        def norm(width, affine=chosen is not None):
            return nn.GroupNorm(2, width, affine=affine) if groups else nn.BatchNorm2d(width, affine=affine)

        def fit(inputs):
            return nn.Sequential(nn.ReLU(), nn.Conv2d(inputs, width, 1, bias=False), norm(width))

        widths = [3 * width] * 2
        self.stem = nn.Sequential(
            nn.Conv2d(spec.shape[0], widths[0], 3, 1, 1, bias=False), norm(widths[0], True)
        )
        self.reduces = [index in (cells // 3, 2 * cells // 3) for index in range(cells)]
        self.inputs, self.edges, self.wiring = nn.ModuleList(), nn.ModuleList(), []
        for index, reduces in enumerate(self.reduces):
            width *= 1 + reduces
            older = Halve(widths[-2], width, norm) if index and self.reduces[index - 1] else fit(widths[-2])
            self.inputs.append(nn.ModuleList([older, fit(widths[-1])]))
            edges = [(to, source, NAMES) for to in range(2, nodes + 2) for source in range(to)]
            if chosen:
                cell = chosen["reduction" if reduces else "normal"]
                edges = [(to, source, [name]) for to, node in enumerate(cell, 2) for source, name in node]
            self.wiring.append([edge[:2] for edge in edges])
            self.edges.append(
                nn.ModuleList(
                    nn.ModuleList(
                        operation(name, width, 1 + (reduces and source < 2), norm, not chosen)
                        for name in names
                    )
                    for _, source, names in edges
                )
            )
            widths.append(nodes * width)
        self.head = nn.Linear(widths[-1], spec.num_classes)
        self.tables = None if chosen else nn.Parameter(torch.zeros(len(set(self.reduces)), len(edges), 8))

    def forward(self, x):
        outputs = [self.stem(x)] * 2
        for reduces, inputs, edges, wiring in zip(
            self.reduces, self.inputs, self.edges, self.wiring, strict=True
        ):
            nodes = {0: inputs[0](outputs[-2]), 1: inputs[1](outputs[-1])}
            shares = None if self.tables is None else self.tables[-1 if reduces else 0].softmax(-1)
            for row, (edge, (to, source)) in enumerate(zip(edges, wiring, strict=True)):
                if shares is None:
                    y = edge[0](nodes[source])
                else:
                    y = sum(
                        share * each(nodes[source]) for share, each in zip(shares[row], edge, strict=True)
                    )
                nodes[to] = nodes[to] + y if to in nodes else y
            outputs.append(torch.cat(list(nodes.values())[2:], 1))
        return self.head(outputs[-1].mean((2, 3)))

    def twins(self, model):
        """Pairs of the same parameter, here and in flcore's `model`."""
        pairs = [(self.stem, model.base.stem), (self.head, model.head)]
        for inputs, edges, wiring, cell in zip(
            self.inputs, self.edges, self.wiring, model.base.cells, strict=True
        ):
            if self.tables is None:
                theirs = cell.wiring.edges
            else:
                theirs = [cell.wiring.fans[source].edges[to - max(2, source + 1)] for to, source in wiring]
            pairs += [(inputs[0], cell.older), (inputs[1], cell.newer), *zip(edges, theirs, strict=True)]
        found = [] if self.tables is None else [(self.tables, model.base.tables)]
        found += [pair for a, b in pairs for pair in zip(a.parameters(), b.parameters(), strict=True)]
        assert len(found) == len(list(self.parameters())) == len(list(model.parameters()))
        return found

    @torch.no_grad()
    def copying(self, model):
        self.to(model.head.weight.dtype)
        for own, theirs in self.twins(model):
            own.copy_(theirs)
        return self


class PlainSearch:
    """One client's round of the search, on `torch.optim`."""

    def __init__(self, plain, lamda=1.0, table_rate=3e-4, max_norm=5.0, prunes=True):
        """Unless it `prunes`, every backward pass computes every gradient, as `loss.backward()` does."""
        self.plain, self.lamda, self.max_norm = plain, lamda, max_norm
        self.weights = [p for p in plain.parameters() if p is not plain.tables]
        self.wanted = [plain.tables] if prunes else None
        self.sgd = torch.optim.SGD(self.weights, 0.025, momentum=0.9, weight_decay=3e-4)
        if plain.tables is not None:
            self.adam = torch.optim.Adam([plain.tables], table_rate, (0.5, 0.999), weight_decay=1e-3)

    def loss(self, batch):
        return functional.cross_entropy(self.plain(batch[0]), batch[1])

    def step(self, training, validation=None):
        if validation:
            self.adam.zero_grad()
            self.loss(validation).backward(inputs=self.wanted)
            (self.lamda * self.loss(training)).backward(inputs=self.wanted)
            self.adam.step()
        self.sgd.zero_grad()
        self.loss(training).backward(inputs=self.weights)
        nn.utils.clip_grad_norm_(self.weights, self.max_norm)
        self.sgd.step()
