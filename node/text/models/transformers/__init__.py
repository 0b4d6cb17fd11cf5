"""Runs transformers' definition of a model on Baton's layers. docs/model-families.md describes the steps."""
