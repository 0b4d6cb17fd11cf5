"""Text in and text out, whatever the API: templates, tokenizing, grammars, detokenizing and parsers."""
