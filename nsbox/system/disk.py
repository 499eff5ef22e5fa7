"""How much of a disk nsbox leaves to its other users."""

RESERVE = 256 << 20  # bytes, which no run may take
