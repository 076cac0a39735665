"""Which samples a batch holds, and the batch without some of them."""
