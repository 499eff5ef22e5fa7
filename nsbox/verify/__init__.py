"""`nsbox verify`: checks that try a policy's protections in real sandboxes.

A check runs on the host and judges what a probe saw inside. Both must be harmless even if the
sandbox confines nothing and the caller is root.
"""
