"""Files of inputs, for `--file`."""
