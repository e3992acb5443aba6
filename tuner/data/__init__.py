"""Reading data sets, splitting them, and sampling batches."""
