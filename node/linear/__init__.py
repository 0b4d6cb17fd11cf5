"""What the linear layers of text models and of denoisers share: how weights are packed, and LoRA adapters."""
