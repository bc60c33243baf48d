"""Takes settings to a finished run: it plans, prepares and executes."""
