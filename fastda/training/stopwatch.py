"""Times training steps without synchronising the device at every step."""

import time

import torch


class Stopwatch:
    """Accumulates `seconds` and `steps` over intervals. It synchronises the device only in `start` and `stop`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds, self.steps = 0.0, 0
        self._interval_start: tuple[float, int] | None = None

    def start(self, step: int) -> None:
        self._interval_start = self._interval_start or (self._read_clock(), step)

    def stop(self, step: int) -> None:
        if self._interval_start:
            self.seconds += self._read_clock() - self._interval_start[0]
            self.steps += step - self._interval_start[1]
            self._interval_start = None

    @property
    def ms_per_step(self) -> float | None:
        return 1000 * self.seconds / self.steps if self.steps else None

    def _read_clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()
