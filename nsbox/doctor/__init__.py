"""`nsbox doctor` checks what this host supports, and names the remedy for what it lacks."""
