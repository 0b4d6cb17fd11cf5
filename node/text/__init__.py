"""Text ranks: the scheduler, the runner, the models and sampling."""
