"""Object stores, through fsspec: their URLs, their clients, and what goes wrong with them."""
