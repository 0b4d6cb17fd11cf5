"""OpenAI's routes, with the extensions that vLLM's and SGLang's clients use."""
