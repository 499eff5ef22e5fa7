"""The caller's side of a sandbox: approvals, its life from creation to end, and the `Result`."""
