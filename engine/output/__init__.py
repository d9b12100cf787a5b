"""The files of the output directory, and their atomic publication."""
