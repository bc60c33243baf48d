"""Reads, checks and fetches scenario files and wording."""
