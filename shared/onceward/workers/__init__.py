"""Claims the steps that are due, and runs them under a lease."""
