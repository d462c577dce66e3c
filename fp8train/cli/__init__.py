"""One module per command. Turns failures into one message and an exit code."""
