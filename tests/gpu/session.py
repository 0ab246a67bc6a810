"""The report, and child processes that have to end in time."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TextIO

OK, SKIPPED, FAILED = "ok", "skipped", "FAILED"
# No part gets anywhere in less.
_USEFUL_SECONDS_MIN = 5
_COST_LINE = re.compile(r"cu\w+ [\d.]+")


class Report:
    """Written line by line. All but the costs of driver calls are comments, so `simulate --costs` loads it."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.counts: Counter[str] = Counter()

    def write(self, text: str = "") -> None:
        for line in text.splitlines() or [""]:
            line = line if line.startswith("#") or _COST_LINE.fullmatch(line) else f"# {line}".rstrip()
            print(line, file=self._file, flush=True)
            print(line, flush=True)

    def verdict(self, status: str, name: str, detail: str) -> None:
        self.counts[status] += 1
        self.write(f"{status:<8} {name}: {detail}")


class Clock:
    """Shares a fixed time out among child processes."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def has_time(self) -> bool:
        return self.seconds_left() >= _USEFUL_SECONDS_MIN

    def share(self, fraction: float) -> Clock:
        return Clock(fraction * self.seconds_left())

    def run(self, command: Sequence[str], variables: Mapping[str, str], hear: Callable[[str], None]) -> str | None:
        """Passes each line of output to `hear`. Returns None on success, and otherwise how the command ended."""
        child = subprocess.Popen(
            command,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )

        def listen() -> None:
            for line in child.stdout or ():
                hear(line.rstrip("\n"))

        # A daemon, and joined with a limit: a process that hangs inside the driver may not even die when killed.
        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        limit_seconds = max(0.0, self.seconds_left())
        try:
            code = child.wait(limit_seconds)
        except subprocess.TimeoutExpired:
            return f"it was stopped at its limit of {limit_seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            listener.join(2)
        if code < 0:
            return f"it died of signal {-code}"
        return f"it exited with code {code}" if code else None
