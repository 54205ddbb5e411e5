"""Defers SIGINT and SIGTERM to the end of the current training step."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield a list that collects SIGINT and SIGTERM numbers. The third SIGINT raises KeyboardInterrupt.

    The second does not, because under torchrun each rank receives one from the terminal and one from the launcher.
    """
    signals: list[int] = []

    def record_signal(number: int, _frame: object) -> None:
        signals.append(number)
        if signals.count(signal.SIGINT) > 2:
            raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, record_signal) or signal.SIG_DFL)
        yield signals
