"""Builds the image, and executes a job in its container."""
