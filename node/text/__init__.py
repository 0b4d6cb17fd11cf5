"""Text ranks: the scheduler, the paged cache, the models and sampling."""
