import json
from collections import Counter

import pytest
import torch

from flcore.errors import UsageError
from flcore.models import darts, find_architecture
from flcore.models.darts import FEDNAS_V1, Genotype

V1 = json.loads(darts.to_json(FEDNAS_V1))


def test_derivation_by_hand():
    # Columns: none, max, avg, skip, sep 3, sep 5, dil 3, dil 5. Each row of shares sums to 100.
    normal = [
        [79, 1, 1, 1, 1, 1, 15, 1],  # Into 2: both edges stay, and `none` is never chosen.
        [10, 10, 30, 10, 10, 10, 10, 10],
        [65, 5, 5, 5, 11, 3, 3, 3],  # Into 3: the largest share of all is `none`'s, and does not count.
        [2, 14, 14, 14, 14, 15, 14, 13],
        [40, 2, 2, 48, 2, 2, 2, 2],
    ]
    reduction = [[10, 30, 10, 10, 10, 10, 10, 10]] * 5  # Equal edges: the earlier ones stay.
    # Raising a row changes no share, but would fool a rule that compared raw values.
    tables = torch.tensor([normal, reduction]).log()
    tables[0, 2] += 9
    found = Genotype.derived(tables, cells=5, channels=4)
    assert found.normal == (
        ((0, "dil_conv_3x3"), (1, "avg_pool_3x3")),
        ((1, "sep_conv_5x5"), (2, "skip_connect")),
    )
    assert found.reduction == (((0, "max_pool_3x3"), (1, "max_pool_3x3")),) * 2
    assert (found.cells, found.channels) == (5, 4)


def test_random_architectures_are_uniform_and_survive_a_file(tmp_path):
    peers = [FEDNAS_V1.random_peer(seed) for seed in range(700)]
    pairs = Counter(tuple(edge.source for edge in peer.normal[2]) for peer in peers)
    operations = Counter(edge.operation for peer in peers for edge in peer.reduction[3])
    assert len(pairs) == 6 and min(pairs.values()) > 85
    assert len(operations) == 7 and min(operations.values()) > 160
    assert len({peer.name for peer in peers}) == 700
    for peer in peers[:10]:
        (tmp_path / "a.json").write_text(darts.to_json(peer, round=3))
        assert darts.find_genotype(str(tmp_path / "a.json")) == peer


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_edited_by_hand_is_the_same_architecture(encoding, tmp_path):
    turned = [
        [[name.upper().replace("_", "-"), source] for name, source in node[::-1]] for node in V1["normal"]
    ]
    (path := tmp_path / "my@own.JSON").write_text(json.dumps(V1 | {"normal": turned}, indent=4), encoding)
    assert find_architecture(str(path)).name == find_architecture("fednas-v1").name == "FedNAS_V1"
    assert darts.find_genotype(f"{path}@20x36") == darts.find_genotype(
        darts.resized("FedNAS_V1@3x36", 20, None)
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        (" " * 2**21, "over 1 MiB"),
        ("[1]", 'no "format_version"'),
        ('{"format_version": 1}', 'no "cells"'),
        ('{"format_version": 1, "cells": 3, "channels": 4, "reduction": [[["skip_connect", 0], '
         '["skip_connect", 1]]]}', 'need a "normal" cell'),
        ({"format_version": 2}, "its format is 2.*Upgrade"),
        ({"reduce": []}, "'reduce' is not one of its keys"),
        ({"cells": 10**9}, "cells must be a whole number from 1 to 50"),
        ({"channels": "16"}, "channels must be a whole number"),
        ({"normal": []}, "must list 1 to 8 nodes"),
        ({"normal": [[["skip_connect", 0]]]}, "node 2 of the normal cell must be two edges"),
        ({"normal": [[["skip_connect", 0], ["skip_connect", 2]]]}, "two different nodes of 0 to 1"),
        ({"normal": [[["skip_connect", 0], ["skip_connect", 0]]]}, "two different nodes"),
        ({"reduction": [[["none", 0], ["skip_connect", 1]]]}, "uses 'none'. Choose from: max_pool_3x3"),
    ],
    ids=lambda value: str(value)[:24],
)  # fmt: skip
def test_a_bad_file_is_refused_with_its_fault(content, message, tmp_path):
    (path := tmp_path / "a.json").write_text(
        content if isinstance(content, str) else json.dumps(V1 | content)
    )
    with pytest.raises(UsageError, match=rf"a\.json: .*{message}"):
        find_architecture(str(path))


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing.json", "No such file"), ("FedNAS_V1@20", "as in @20x36"), ("FedNAS_V1@0x4", "from 1 to 50")],
)
def test_a_bad_name_is_refused(name, message):
    with pytest.raises(UsageError, match=message):
        find_architecture(name)
