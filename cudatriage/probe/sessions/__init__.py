"""What `guard`, `run`, `watch` and `scan` each do with the hooks' events and the violations."""
