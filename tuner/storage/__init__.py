"""The authoritative state: `record.db` and checkpoints."""
