"""Executes a prepared run somewhere else: detached, or in the container."""
