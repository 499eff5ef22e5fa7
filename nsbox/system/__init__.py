"""System call wrappers, safe paths, the state directory, and safety across forks and signals."""
