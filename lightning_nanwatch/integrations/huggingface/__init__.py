"""The adapter for Hugging Face's Trainer. Nothing here imports transformers before it is given one."""
