"""Keeps and queries the DuckDB index over every run."""
