"""Spares Triton's interpreter the work that has no bearing on a kernel's results."""

from dataclasses import replace
from functools import cache

from triton.runtime import interpreter


def speed_up_interpreter():
    patch_language = interpreter._patch_lang

    @cache
    def patch_for_good(function):
        """Triton would swap in its own `tl` at every call, and back after each launch, in case the process compiles."""
        patch_language(function)
        return interpreter._LangPatchScope()  # with nothing to undo

    interpreter._patch_lang = patch_for_good
    # It would repeat each integer operation in 64 bits, for an assertion that it then drops.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
