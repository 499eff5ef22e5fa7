"""System call filters.

`rules` has them as data, `foreign` reads Docker's, `chain` picks those of a policy, `probes` says
which refusals skip the supervisor, `compiler` makes BPF, and `names` knows the calls' numbers.
"""

# Compiled filters hold this number where each launch puts a secret one (see launcher/command.py).
PASS_PLACEHOLDER = 0x5EC2E7A1_9A55C0DE
