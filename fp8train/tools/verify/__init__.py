"""`verify`: compiles the step for a GPU that need not be there, and reads the result."""
