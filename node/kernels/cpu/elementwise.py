"""Makes torch's activation functions give a token the same bits in any batch.

On a CPU, torch computes most of a tensor with vector code and its last few elements with scalar code, and for these
functions the two round differently. Padding the tensor sends every element through the vector code.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

_STEP = 32  # elements in one turn of torch's vector loop: two AVX-512 vectors of float32
_FUNCTIONS = "sigmoid", "silu", "softplus", "gelu"


@cache
def make_batch_invariant() -> torch.library.Library:
    """For the whole process. The overrides last as long as the library, which the cache keeps."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns of every override
        for name in _FUNCTIONS:
            library.impl(name, partial(_padded, getattr(torch.ops.aten, name).out), "CPU")
    return library


def _padded(function: Callable[..., Tensor], x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    size = x.numel()
    if x.dtype != torch.float32:
        return function(x, *arguments, **options, out=torch.empty_like(x, dtype=torch.result_type(x, 1.0)))
    if not size % _STEP and x.is_contiguous():
        return function(x, *arguments, **options, out=torch.empty_like(x))
    flat = x.new_empty(size + -size % _STEP)
    flat[size:] = 0
    result = flat[:size].view(x.shape).copy_(x)
    function(flat, *arguments, **options, out=flat)
    return result
