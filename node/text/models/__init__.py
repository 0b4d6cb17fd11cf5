"""Model definitions: Baton's own decoder, and transformers' models on Baton's cache."""
