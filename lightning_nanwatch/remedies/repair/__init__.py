"""Put a numerically stable form in place of a call that keeps failing."""
