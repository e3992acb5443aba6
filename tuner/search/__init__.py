"""Sampling, scheduling and coordinating trials. Imports neither Ray nor MLflow."""
