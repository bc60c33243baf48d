"""Runs PropensityBench reproducibly. The public Python interface is `pbench.api`; all else may change."""
