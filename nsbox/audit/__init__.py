"""The audit log (`log` writes it, `reading` and `metrics` read it) and the quarantine."""
