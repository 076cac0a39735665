"""Run a recorded step again, as it was or with a change, and leave no trace."""
