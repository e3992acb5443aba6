"""Samplers, which suggest the parameter values of the next trial."""
