"""The screens, one to a module. None imports another: see `routes.py`."""
