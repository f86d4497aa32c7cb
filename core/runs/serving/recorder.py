"""Records what a run is. Whatever takes time to find out is found beside the run's start-up."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...protocol import events as ev
from ...system import git, installed
from ..plain_values import plain_config, short_text
from ..summary import write_settings
from .host import RunHost

_PATIENCE = 2.0  # seconds that the end of a run waits for git


class Recorder:
    def __init__(self, host: RunHost, command: Sequence[str], source: str, config: object = None) -> None:
        """`source` is the config file or script. `config` is copied before this returns."""
        self._host, self._source, directory = host, source, ""
        with suppress(OSError):  # it may have been deleted
            directory = os.getcwd()
        settings = None if config is None else plain_config(config)
        known = ev.Provenance(tuple(map(short_text, command)), directory, settings)
        self._known, self._lock = known, threading.Lock()
        host.publish(known)
        self._thread = threading.Thread(target=self._find, name="cgtop-recorder", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Before the host closes."""
        self._thread.join(_PATIENCE)

    def add_config(self, config: dict[str, Any] | None) -> None:
        """For one that is known only once the run has begun."""
        self._add(config=config)
        self._write_settings()

    def _add(self, **facts: Any) -> None:
        with self._lock:
            self._known = replace(self._known, **facts)
            self._host.publish(self._known)

    def _write_settings(self) -> None:
        with self._lock, suppress(OSError):  # the journal has them too, and warns of a full disk
            write_settings(self._host.folder, self._source, self._known.config)

    def _find(self) -> None:
        self._write_settings()
        try:
            self._add(versions=installed.versions(), hardware=installed.hardware())
        except Exception as error:  # such as a package's damaged metadata
            self._host.publish(ev.Message(f"versions and hardware are not recorded: {error!r}", "warning"))
        here = Path(self._known.directory)
        for folder in dict.fromkeys([(here / self._source).parent if self._source else here, here]):
            if commit := git.head_commit(folder):
                self._add(git=ev.Git(commit))
                self._add(git=ev.Git(commit, git.is_dirty(folder)))
                return
