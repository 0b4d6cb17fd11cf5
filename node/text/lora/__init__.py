"""LoRA adapters on a text rank: reading one, and fitting it to the model."""
