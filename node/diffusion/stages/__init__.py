"""The stages of an image: encode, denoise and vae."""
