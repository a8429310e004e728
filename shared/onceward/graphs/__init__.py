"""Finds and imports the user's graphs."""
