"""Answers requests, by a provider through litellm, or the simulated model."""
