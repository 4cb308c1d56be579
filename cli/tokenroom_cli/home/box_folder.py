"""Names the folder in which a box keeps its pins and the rest of its state."""

import hashlib
import re
from pathlib import Path

from tokenroom_cli.settings import Settings


def state_folder(settings: Settings) -> Path:
    """Return the box's folder. It depends on --node, but not on the host name, which may change."""
    if "node" not in settings.model_fields_set:
        return settings.home / "boxes" / "default"
    name = re.sub(r"[^a-z0-9_-]", "_", settings.node)[:40]
    if name != settings.node or name == "default":
        name += "-" + hashlib.sha256(settings.node.encode()).hexdigest()[:8]
    return settings.home / "boxes" / name
