"""The exported folder: the traced model, what it takes and gives, and for a table a script."""

import inspect
import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from flcore.data import cells
from flcore.data.bundle import draft_folder
from flcore.data.prepared import PreparedData
from flcore.engine import metrics
from flcore.engine.job import Station
from flcore.errors import UsageError
from flcore.executors.host import cpu_settings
from flcore.exporting import predict
from flcore.exporting.predictor import predictor, station_of
from flcore.results.result import Result
from flcore.training.streams import global_streams_kept

FORMAT_VERSION = 1
_BATCH = 100


def export(
    result: Result | str | os.PathLike[str],
    client: int | str,
    folder: str | os.PathLike[str],
    **settings: Any,
) -> Path:
    """Write the model that a client was last scored with into a new folder, for use without flcore.

    `settings` are those of `flcore.run` that its file cannot give: your own `plugin`, `model` or `dataset`,
    or a `data_dir` that has moved.
    """
    result = result if isinstance(result, Result) else Result(result)
    folder, client = Path(folder).expanduser().absolute(), result.client_id(client)
    if folder.exists():
        raise UsageError(f"{folder} exists already. Remove it, or name a new folder.")
    if client not in result.client_ids:
        raise UsageError(
            f"{result.path.name} did not score client {client}. Its `.clients` lists those it did."
        )
    weights = result.weights(client)
    with global_streams_kept(), cpu_settings(threads=1):
        station = station_of(result, settings)
        batches = _test_samples(station, client)
        program = _traced(predictor(station, client, weights), batches[0][0], station)
        _check_loss(program.module(), batches, result, client)
    description = _description(station, result, client, batches[0][0])
    try:
        with draft_folder(folder.parent) as draft:
            torch.export.save(program, draft / "model.pt2")
            (draft / "model.json").write_text(json.dumps(description, indent=1), encoding="utf-8")
            if "inputs" in description:
                _copy_script(draft)
            return draft.rename(folder)
    except OSError as error:
        raise UsageError(f"Cannot write {folder}: {error.strerror}. Choose another place.") from None


def _test_samples(station: Station, client: int) -> list[tuple[Tensor, Tensor]]:
    samples, spec = station.site.samples([client], "test"), station.job.shards.spec
    batches = [(batch.x, batch.y) for chunk in samples.chunks(None, _BATCH) for batch in chunk.batches()]
    if spec.kind == "text":
        return [(nn.functional.pad(x, (0, spec.shape[0] - x.shape[1])), y) for x, y in batches]
    return batches


class _OneWayToDistances(TorchFunctionMode):
    """`torch.cdist` chooses its algorithm by the batch size, which a trace must leave open."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        chosen = {"compute_mode": "use_mm_for_euclid_dist"} if func is torch.cdist else {}
        return func(*args, **(kwargs or {}) | chosen)


def _traced(module: nn.Module, like: Tensor, station: Station) -> torch.export.ExportedProgram:
    # The example is saved with the program, so it must be nobody's data.
    example, any_size = like.new_ones((2, *like.shape[1:])), torch.export.Dim("batch")
    try:
        with _OneWayToDistances():
            return torch.export.export(module, (example,), dynamic_shapes=({0: any_size},))
    except Exception as error:  # Tracing runs the model's own code.
        cfg, cause = station.job.cfg, str(error).strip().partition("\n")[0]
        raise UsageError(
            f"torch.export cannot trace {cfg.model} under {cfg.algorithm}, so take `.weights(client)` "
            f"instead. It failed with: {cause}"
        ) from error


def _check_loss(module: nn.Module, batches: list[tuple[Tensor, Tensor]], result: Result, client: int) -> None:
    logits, labels = torch.cat([module(x) for x, _ in batches]), torch.cat([y for _, y in batches])
    loss = float(metrics.losses(logits, labels, np.array([len(labels)])))
    stored = float(result.stored.rows[-1]["clients/test_loss"][result.client_ids.index(client)])
    rounds_alike = result.config["device"] == "cpu" and result.config["precision"] != "bf16"
    tolerance = 1e-3 if rounds_alike else 5e-2
    if not math.isclose(loss, stored, rel_tol=tolerance, abs_tol=tolerance):
        raise UsageError(
            f"Built again, the model has a test loss of {loss:.5g}, and the run recorded {stored:.5g}. "
            "Use the code that the run had. A predictor must keep all that it learns in its state_dict."
        )


def _description(station: Station, result: Result, client: int, x: Tensor) -> dict[str, Any]:
    cfg, spec, data = station.job.cfg, station.job.shards.spec, station.job.shards.source
    description = {
        "format_version": FORMAT_VERSION,
        "client": result.client_names[result.client_ids.index(client)],
        "dataset": cfg.dataset,
        "algorithm": cfg.algorithm,
        "model": cfg.model,
        "classes": list(map(str, range(spec.num_classes))),
        "shape": spec.shape,
        "dtype": str(x.dtype).removeprefix("torch."),
    }
    if spec.kind == "image":
        description |= {"scale": spec.scale, "offset": spec.offset}
    if isinstance(data, PreparedData):
        description |= {"classes": data.classes_of(client), "client_column": data.settings.client}
        description |= data.preparation()
    return description


def _copy_script(folder: Path) -> None:
    script = inspect.getsource(predict).replace(f"from {cells.__name__} import", "from cells import")
    (folder / "predict.py").write_text(script, encoding="utf-8")
    (folder / "cells.py").write_text(inspect.getsource(cells), encoding="utf-8")
