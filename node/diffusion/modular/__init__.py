"""One family for every pipeline that diffusers offers as modular blocks. The blocks run as they are."""
