"""Hyperparameter search for out-of-distribution detection. `tuner.api` has the commands."""
