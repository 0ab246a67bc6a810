"""Runs each case of an engine on stock PyTorch and on cudapool, and compares what they tell. `run` starts it."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

HERE = Path(__file__).absolute().parent
COMMAND = str(HERE.parents[1] / "target/release/cudapool")
PATIENCE_S = 900
CASES = {
    "vllm": ["eager", "graphs", "graphs sleep", "serve", "graphs sleep ranks"],
    "sglang": ["eager", "graphs", "graphs sleep", "graphs sleep ranks"],
}
Figures = dict[str, list[Any]]


def run(engine: str, case: str, log: Path, prefix: list[str]) -> tuple[Figures, list[str]]:
    """What the job told, and what went wrong."""
    command = [*prefix, sys.executable, str(HERE / f"{engine}_job.py"), *case.split()]
    variables = os.environ | {"STANDIN_DEVICES": "2" if "ranks" in case else "1"}
    with log.open("w") as output:
        job = subprocess.Popen(command, env=variables, stdout=output, stderr=output, start_new_session=True)
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(PATIENCE_S)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
    text, figures = log.read_text(errors="replace"), defaultdict(list)
    for name, value in map(json.loads, re.findall(r"## (\[.*\])$", text, re.MULTILINE)):
        figures[name].append(value)
    faults = [f"{log} has {line!r}" for line in re.findall(r"standin: .*", text)[:1]]
    if job.wait() != 0 or "tokens" not in figures:
        faults.append(f"the job failed: see {log}")
    if prefix and "peak held" not in text:
        faults.append(f"the job did not use cudapool: see {log}")
    return figures, faults


def compare(engine: str, case: str, logs: Path) -> bool:
    name = f"{engine} {case}"
    stock, stock_faults = run(engine, case, logs / f"{name} stock.log".replace(" ", "-"), [])
    ours, faults = run(engine, case, logs / f"{name} cudapool.log".replace(" ", "-"), [COMMAND, "run", "--"])
    faults += stock_faults
    if ours["tokens"] != stock["tokens"]:
        faults.append("the numbers of tokens differ")
    blocks, stock_blocks = sum(ours["cache blocks"]), sum(stock["cache blocks"])
    shown = [f"cache blocks: {blocks} against {stock_blocks}"]
    if not blocks >= stock_blocks > 0:
        faults.append("the cache is smaller")
    if "sleep" in case:
        sleeps, stock_sleeps = ours["sleep MiB"], stock["sleep MiB"]
        shown.append(f"MiB held before and after each sleep: {sleeps} against {stock_sleeps}")
        freed_mib, stock_freed_mib = (sum(before - after for before, after in it) for it in (sleeps, stock_sleeps))
        if not freed_mib >= stock_freed_mib > 0:
            faults.append("sleeping frees less")
    print(f"{'FAILED' if faults else 'ok':6} {name:26} {'; '.join([*shown, *faults])}", flush=True)
    return not faults


if __name__ == "__main__":
    logs, engine, *cases = sys.argv[1:]
    outcomes = [compare(engine, case, Path(logs)) for case in cases or CASES[engine]]
    sys.exit(not all(outcomes))
