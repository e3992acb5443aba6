"""Exports, tables and figures, all of them functions of tracked runs."""
