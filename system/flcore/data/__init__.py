"""Data sets, their partitions among clients, and the store that holds both."""

from flcore.data.downloads import Download
from flcore.data.memory import from_clients
from flcore.data.prepare import open_dataset, prepare
from flcore.data.prepared import client_names
from flcore.data.raw import Raw
from flcore.data.samples import Samples
from flcore.data.settings import Settings
from flcore.data.sources import DATASETS, register_dataset
from flcore.data.spec import PADDING, DataSpec, FederatedData, Split

__all__ = [
    "DATASETS",
    "PADDING",
    "DataSpec",
    "Download",
    "FederatedData",
    "Raw",
    "Samples",
    "Settings",
    "Split",
    "client_names",
    "from_clients",
    "open_dataset",
    "prepare",
    "register_dataset",
]
