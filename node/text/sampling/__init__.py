"""From logits to tokens: penalties, grammars, samplers and log-probabilities."""
