"""The decoder, its engine and its scheduler. They lie below training, which samples from them."""
