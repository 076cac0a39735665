"""Which records a batch holds, and the batch that never held some of them."""
