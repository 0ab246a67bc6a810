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
NO_TIME = "no time was left"
# How the stand-in driver starts the line that tells of a broken rule.
VIOLATION_MARK = "standin:"
# No part gets anywhere in less.
_USEFUL_SECONDS_MIN = 3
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

    def verdict(self, name: str, status: str, detail: str) -> None:
        self.counts[status] += 1
        self.write(f"{status:<8} {name}: {detail}")


class Clock:
    """Holds child processes to a deadline."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def has_time(self) -> bool:
        return self.seconds_left() >= _USEFUL_SECONDS_MIN

    def at_most(self, seconds: float) -> Clock:
        return Clock(min(seconds, self.seconds_left()))

    def run(self, command: Sequence[str], variables: Mapping[str, str], hear: Callable[[str], None]) -> str | None:
        """Passes each line of output to `hear`. Returns None on success, NO_TIME, or how the command failed."""
        if not self.has_time():
            return NO_TIME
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
        try:
            code = child.wait(max(0.0, self.seconds_left()))
        except subprocess.TimeoutExpired:
            # A dry run passes this on to its job, which has a process group of its own.
            child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(1)
            return NO_TIME
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            listener.join(2)
        if code < 0:
            return f"it died of signal {-code}"
        return f"it exited with code {code}" if code else None
