"""Building blocks that know nothing of a training step."""
