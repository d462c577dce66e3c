"""What is done with a finished model: generating, scoring and exporting."""
