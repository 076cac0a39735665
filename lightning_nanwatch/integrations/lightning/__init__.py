"""The guard in a Lightning Trainer. ``patch_table.py`` lists all that is changed there."""
