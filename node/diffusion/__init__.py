"""Image ranks: the scheduler, and diffusers pipelines split into stages."""
