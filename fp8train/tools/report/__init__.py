"""One HTML page about one run or several. It reads run folders, and needs no JAX."""
