"""The command line. It imports the rest only inside a command, so that help appears at once."""
