"""The HTTP functions. The entry points in functions/ only name them."""
