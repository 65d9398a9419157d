"""What the driver and slots share about values: hashes, formats, files, parameters and the project's sources."""
