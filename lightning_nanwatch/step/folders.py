"""Where a run's incident files go by default."""

from lightning.pytorch import Trainer


def incident_folder(trainer: Trainer) -> str:
    """Every rank calls it, since ``trainer.log_dir`` is a collective."""
    return f"{trainer.log_dir}/nanwatch"
