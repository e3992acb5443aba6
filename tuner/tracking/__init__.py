"""MLflow, written and read, and the selection rule that every reader shares."""
