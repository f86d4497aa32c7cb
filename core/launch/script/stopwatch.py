"""When each step of a script ended, for the bench. It never waits for the GPU until the last."""

import json
import random
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch


class Stopwatch:
    def __init__(self, file: str) -> None:
        self._file = Path(file)
        self._host: dict[int, float] = {}
        self._events: dict[int, torch.cuda.Event] = {}
        self._stream: torch.cuda.Stream | None = None

    def seed(self) -> None:
        """So that two runs of a script that sets no seed can be compared."""
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)

    def mark(self, step: int) -> None:
        self._host[step] = time.perf_counter()
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            self._stream = self._stream or torch.cuda.current_stream()
            self._events[step] = event = torch.cuda.Event(enable_timing=True)
            event.record(self._stream)

    def write(self, **more: Any) -> None:
        times, card = self._host, "CPU"
        if self._stream is not None:
            self._stream.synchronize()
            first = next(iter(self._events.values()))
            times = {step: first.elapsed_time(event) / 1000 for step, event in self._events.items()}
            card = torch.cuda.get_device_name(self._stream.device)
        record = {"times": list(times.items()), "card": card, "torch": torch.__version__, **more}
        self._file.write_text(json.dumps(record))
