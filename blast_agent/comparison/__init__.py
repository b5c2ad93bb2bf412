"""Methods side by side, over seeds: `blast-agent compare`."""
