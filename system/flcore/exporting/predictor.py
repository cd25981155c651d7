"""The module that a client of a stored run was scored with, built again."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from flcore.config import Files, Hardware, Inversion, Simulation, Uploads
from flcore.engine.federation import Federation
from flcore.engine.job import Job, Station
from flcore.engine.tasks import ClientTask
from flcore.errors import UsageError
from flcore.executors.serial import SerialExecutor
from flcore.models import Model
from flcore.ops import replica
from flcore.planning import plan
from flcore.results.result import Result
from flcore.training.workspace import Workspace

_WITHOUT_BEARING = (Hardware, Files, Simulation, Uploads, Inversion)
"""On the form of a predictor."""
_NOT_CARRIED_OVER = {"plugin", *(name for group in _WITHOUT_BEARING for name in group.fields())} - {
    "data_dir"
}
"""Plugins are among them, because a file must not choose code to run."""


def station_of(result: Result, settings: Mapping[str, Any]) -> Station:
    """The run's job on this machine's CPU. `settings` has what a file cannot hold, or what has moved."""
    stored = {name: value for name, value in result.config.items() if name not in _NOT_CARRIED_OVER}
    try:
        job = plan(stored | {**settings, "device": "cpu", "executor": "serial"}, _ignore)
    except UsageError as error:
        raise UsageError(
            f"Cannot set up the run of {result.path.name} again. Pass any `plugin`, `model` or `dataset` of "
            f"your own that it had, and `data_dir` if the data has moved. {error}"
        ) from error
    _check_partition(job, result.stored.attributes["partition_hash"])
    return replace(job, repeat=int(result.stored.attributes["repeat"])).open(torch.device("cpu"))


def _ignore(text: str) -> None:
    """The run itself gave these notices."""


def _check_partition(job: Job, trained_on: str) -> None:
    if job.shards.source.partition_hash != trained_on:
        raise UsageError(
            f"{job.cfg.dataset} is no longer the partition that the run trained on. If it was made anew, "
            f"pass dataset='{job.cfg.dataset}-{trained_on[:8]}'."
        )


def predictor(station: Station, client: int, weights: Mapping[str, torch.Tensor]) -> nn.Module:
    """The method gives the form, as before any training, and the saved weights all the values."""
    model = station.plain_model.module
    assert isinstance(model, Model)
    module = replica(_untrained(station, client) if station.job.method.personal else model)
    own, exported = model.state_dict(), model.exported(model.state_dict())
    if weights.keys() == exported.keys():
        weights = {ours: weights[theirs] for ours, theirs in zip(own, exported, strict=True)}
    try:
        module.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise UsageError(f"The saved weights do not fit {station.job.cfg.model}: {error}") from error
    return module.eval().requires_grad_(False)


def _untrained(station: Station, client: int) -> nn.Module:
    federation = Federation(station, _ignore, lambda outcomes, count: outcomes)
    federation.start(SerialExecutor(station), None)
    with federation.server_turn("broadcast"):
        shared, private = federation.message("broadcast"), federation.message("send", client)
    task = ClientTask(
        round=0, cost=0, client=client, private=private, state=federation.state.clients.get(client)
    )
    with task.woken(station, Workspace(station.site), shared, "predictor") as (party, message):
        return party.predictor(message)
