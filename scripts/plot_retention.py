"""Draws a run's retention curves: python scripts/plot_retention.py RUN OUT.png"""

import sys
from pathlib import Path

from blast_agent.reporting.drawing import drawn
from blast_agent.reporting.run_figures import curves
from blast_agent.store.folder import RunFolder

run, out = map(Path, sys.argv[1:])
with RunFolder(run).read() as catalog:
    out.write_bytes(drawn(out.suffix[1:], curves, catalog.tasks, catalog.measurements))
