"""Copy what a step or an update may change, and restore it."""
