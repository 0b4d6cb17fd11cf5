"""Puts Baton's linear layers into a pipeline's models, for quantized weights and for LoRA adapters."""
