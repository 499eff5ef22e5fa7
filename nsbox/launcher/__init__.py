"""All the code that runs between fork and exec.

    launcher (main.py)        one per supervisor; only clones, and never sees a job
      init (init.py)          PID 1: builds the root (root.py), reaps, counts writes (quota.py)
        command (command.py)  confines itself, waits for its arguments and execs

The launcher first makes sure that /proc/self/exe cannot be written to (interpreter.py).

A sandbox that lasts for many commands also tells their processes apart (trees.py), changes its
workspace's mount (remount.py), and reads and writes files for the caller (files.py).

Every sandbox copies the launcher's heap, so this package imports next to nothing. It imports
nothing at all after the clone, when the file system may belong to someone else.
"""
