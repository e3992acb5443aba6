"""One module for each command that combines data, search, execution and tracking."""
