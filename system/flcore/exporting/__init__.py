"""One client's model as a folder that works without flcore."""

from flcore.exporting.folder import export

__all__ = ["export"]
