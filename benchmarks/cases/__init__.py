"""The cases of `everything.py`, a module for each table."""
