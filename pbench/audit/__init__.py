"""Checks a run against its journal, and packs runs for others to check."""
