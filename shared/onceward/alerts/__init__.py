"""Tells people of dead letters: who hears of what, in which words, and over which service."""
