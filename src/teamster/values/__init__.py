"""Values and code by content: hashes, formats, files and the project's sources."""
