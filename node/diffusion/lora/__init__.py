"""LoRA adapters on an image or video rank: reading one in any trainer's layout, and fitting it to the pipeline."""
