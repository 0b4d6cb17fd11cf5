"""A rank's LoRA adapters: the layers that they attach to, their weights, and paging one into a slot."""
