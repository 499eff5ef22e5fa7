"""The typed messages between nsbox's processes, their channel, and starting those processes."""
