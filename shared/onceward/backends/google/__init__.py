"""The adapters for Google Cloud. Nothing here opens a connection until it is used."""
