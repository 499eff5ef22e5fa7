"""The parts of tools/real-work."""
