"""System call filters: `rules` reads the lists in profiles/syscalls, `compiler` makes BPF."""

# Compiled filters hold this number where each launch puts a secret one (see launcher/command.py).
PASS_PLACEHOLDER = 0x5EC2E7A1_9A55C0DE
