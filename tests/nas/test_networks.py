import itertools

import pytest
import torch
from torch import nn

from flcore.data.spec import DataSpec
from flcore.models import ModelOptions, build_model, darts, place
from flcore.models.darts.depthwise import Depthwise
from tests.nas.plain import Plain
from tests.tracing import assert_close


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def built(architecture, spec, norm="batch", dtype=torch.float64):
    return place(build_model(architecture, spec, ModelOptions(norm=norm)), "cpu", dtype)


def assert_same_network(model, plain, x, tolerance=1e-9):
    """In training, in every gradient, and then with the statistics that training left."""
    theirs, ours = zip(*plain.twins(model), strict=True)
    found, wanted = model(x), plain(x)
    assert_close(found, wanted, tolerance)
    assert_close(
        torch.autograd.grad(found.sin().sum(), ours),
        torch.autograd.grad(wanted.sin().sum(), theirs),
        tolerance,
    )
    with torch.no_grad():
        assert_close(model.eval()(x), plain.eval()(x), tolerance)


@pytest.mark.parametrize(
    ("size", "shape", "norm", "dtype", "tolerance"),
    [
        ((3, 2, 3), (2, 5, 6), "batch", torch.float64, 1e-9),
        ((3, 2, 1), (1, 8, 8), "group", torch.float64, 1e-9),
        ((3, 8, 2), (3, 8, 8), "batch", torch.float32, 2e-4),
    ],
)
def test_the_supernet_is_the_plain_sum_of_operations(size, shape, norm, dtype, tolerance):
    spec = DataSpec("image", shape, 3)
    model = built(darts.supernet_architecture(*size), spec, norm, dtype)
    nn.init.normal_(model.base.tables)
    plain = Plain(spec, *size, groups=norm == "group").copying(model)
    assert_same_network(model, plain, torch.randn(4, *shape, dtype=dtype), tolerance)


@pytest.mark.parametrize("seed", [None, 0, 1])
def test_a_fixed_network_has_exactly_its_architectures_edges(seed):
    spec, genotype = DataSpec("image", (2, 7, 10), 3), darts.find_genotype("FedNAS_V1@4x2")
    genotype = genotype if seed is None else genotype.random_peer(seed)
    model = built(darts.architecture_of(genotype), spec)
    plain = Plain(spec, 4, 2, 4, genotype.by_kind()).copying(model)
    assert_same_network(model, plain, torch.randn(3, *spec.shape, dtype=torch.float64))


def test_the_papers_supernet_has_the_usual_size():
    spec = DataSpec("image", (3, 32, 32), 10)
    model = build_model(darts.supernet_architecture(8, 16, 4), spec, ModelOptions())
    assert model.base.tables.shape == (2, 14, 8)
    assert sum(parameter.numel() for parameter in model.parameters()) == 1_930_618 + 224


@pytest.mark.parametrize("size", [(1, 1), (6, 8), (7, 5)])
def test_depthwise_gradients_are_pytorchs_to_the_second_order(size):
    for kernel, stride, dilation in itertools.product((3, 5), (1, 2), (1, 2)):
        layer = Depthwise(3, kernel, stride, dilation).double()
        x = torch.randn(2, 3, *size, dtype=torch.float64, requires_grad=True)
        found = []
        for y in (layer(x), nn.Conv2d.forward(layer, x)):
            first = torch.autograd.grad(y.sin().sum(), [x, layer.weight], create_graph=True)
            second = torch.autograd.grad(sum(grad.square().sum() for grad in first), [x, layer.weight])
            found.append([y, *first, *second])
        assert_close(*found)


def test_drop_path_drops_whole_edges_of_single_samples_and_keeps_the_mean():
    pools = ((darts.genotype.Edge(0, "max_pool_3x3"), darts.genotype.Edge(1, "skip_connect")),)
    genotype = darts.Genotype(cells=3, channels=1, normal=pools, reduction=pools)
    wiring = built(darts.architecture_of(genotype), DataSpec("image", (1, 2, 2), 2)).base.cells[0].wiring
    inputs = [torch.full((4000, 1, 2, 2), 3.0), torch.full((4000, 1, 2, 2), 10.0)]
    (node,) = wiring(inputs, 0.25)
    assert node.flatten(1).unique(dim=0).tolist() == [[10.0] * 4, [14.0] * 4]
    assert float(node.mean()) == pytest.approx(13, abs=0.1)
    assert wiring.eval()(inputs, 0.25)[0].unique().tolist() == [13.0]


@pytest.mark.parametrize("norm", ["batch", "group"])
def test_the_supernet_takes_one_sample_that_shrinks_to_one_pixel(norm):
    model = built(darts.supernet_architecture(3, 2, 1), DataSpec("image", (1, 2, 2), 3), norm, torch.float32)
    (grad,) = torch.autograd.grad(model(torch.randn(1, 1, 2, 2)).square().sum(), model.base.tables)
    assert grad.isfinite().all() and grad.any()
