"""Lets a model label episodes by a rubric."""
