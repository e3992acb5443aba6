"""Trials, their states and metrics, and winner selection. Imports no framework."""
