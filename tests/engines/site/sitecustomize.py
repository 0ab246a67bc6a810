"""Every process of an engine reaches the stand-in as it does in a dry run."""

import runpy
from pathlib import Path

runpy.run_path(str(Path(__file__).parents[3] / "python/cudapool/_dry_run/by_path.py"))["install"]()
