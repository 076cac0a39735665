"""Skip a failed step or a loss spike, let a harmless one through, and know when to give up."""
