"""A command's watched paths, as probes of its run."""

import os
import time
from collections.abc import Sequence

from stallwatch._system.file_changes import FileChanges
from stallwatch._system.services import Services
from stallwatch._tracking.sources import Probe

_MOST_THREADS = 8


def probes_for(paths: Sequence[str], cwd: str, services: Services) -> tuple[Probe, ...]:
    """The paths are shared among several, so that one which hangs does not hide the others."""
    paths = [os.path.join(cwd, path) for path in paths]
    shares = (paths[first::_MOST_THREADS] for first in range(min(len(paths), _MOST_THREADS)))
    changes = (
        FileChanges(s, services.store_files, services.clock.now, time.time()) for s in shares
    )
    return tuple(Probe(each.scan, "changing files") for each in changes)
