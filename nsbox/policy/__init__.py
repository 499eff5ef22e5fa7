"""Settings. `model` declares each one once, `values` reads them, `layers` merges their sources."""
