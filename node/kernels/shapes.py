"""The shapes that the operations take. Every back end checks them here, since C and Triton trust their arguments."""

from torch import Tensor

from node.cache.kv_cache import KvCache
from node.cache.state_cache import StateShape
from node.kernels.interface import Convolution, ExpertStacks, Kernels, Matrix, Recurrence
from node.kernels.stripe import Partial
from node.weights.quantized import Weight


def check_pack(weight: Weight, bias: Tensor | None, gated: bool) -> None:
    if len(weight.shape) not in (2, 3) or not weight.shape.numel() or (gated and weight.shape[-2] % 2):
        raise ValueError(f"A weight of {list(weight.shape)} is no {'gated ' * gated}matrix, and no stack of them.")
    _expect("bias", bias, *weight.shape[:-1])


def check_single(matrix: Matrix) -> None:
    if matrix.count > 1:
        raise ValueError(f"A stack of {matrix.count} matrices needs a group for each row. Use `mix` or `by_head`.")


def check_grouped(x: Tensor, stack: Matrix, groups: Tensor, out: Tensor) -> None:
    tokens, choices = groups.shape
    _expect("input", x, tokens, stack.inputs)
    _expect("output", out, tokens * choices, stack.outputs)


def check_mix(x: Tensor, experts: ExpertStacks, chosen: Tensor, weights: Tensor) -> None:
    _expect("input", x, len(chosen), experts.up.inputs)
    _expect("routing weights", weights, *chosen.shape)


def check_convolve(x: Tensor, convolution: Convolution, out: Tensor, tokens: int, state: StateShape) -> None:
    channels = x.shape[1]
    if -(-channels // state.columns) != state.heads:
        raise ValueError(f"A convolution of {channels} channels does not fit a state of {state}.")
    _expect("input", x, tokens, channels)
    _expect("output", out, tokens, channels)
    _expect("weight", convolution.weight, state.rows + 1, channels)
    _expect("bias", convolution.bias, channels)


def check_recur(inputs: Recurrence, out: Tensor, tokens: int, state: StateShape) -> None:
    key_width, width = inputs.key.shape[1], state.heads * state.columns
    if not key_width or key_width % state.rows or state.heads * state.rows % key_width:
        raise ValueError(f"Keys of width {key_width} do not fit a state of {state}.")
    if inputs.rates is None:
        decays = state.heads * (state.rows if inputs.log_decay.shape[1] > state.heads else 1)
    elif inputs.beta is None:
        decays = width
    else:
        raise ValueError("A recurrence has both rates and a beta, but the delta rule takes no rates.")
    _expect("query", inputs.query, tokens, key_width)
    _expect("key", inputs.key, tokens, key_width)
    _expect("value", inputs.value, tokens, width)
    _expect("output", out, tokens, width)
    _expect("log_decay", inputs.log_decay, tokens, decays)
    _expect("beta", inputs.beta, tokens, state.heads)
    _expect("rates", inputs.rates, state.heads, state.rows, state.columns)


def check_attend(
    kernels: Kernels,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    tokens: int,
    pages: KvCache,
    layer: int,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> None:
    if pages.order != kernels.page_order:
        raise ValueError(f"The cache is in the {pages.order} order, which the {kernels.name} kernels don't read.")
    cache = pages.shape
    width, kv_width = query.shape[1], cache.kv_heads * cache.head_dim
    if not width or width % kv_width or not 0 <= layer < cache.layers:
        raise ValueError(f"Layer {layer} with queries of width {width} does not fit a cache of {cache}.")
    if cache.latent and (cache.kv_heads > 1 or cache.latent > cache.head_dim):
        raise ValueError(f"A latent cache needs one KV head, at least as wide as its values, but this is {cache}.")
    if scale <= 0 or (window or 0) < 0 or (softcap or 0) < 0:
        raise ValueError(f"The scale is {scale}, the window {window} and the soft cap {softcap}. All must be positive.")
    heads = width // cache.head_dim
    _expect("query", query, tokens, width)
    _expect("key", key, tokens, kv_width)
    _expect("value", value, tokens, cache.kv_heads * cache.value_dim)
    _expect("output", out, tokens, heads * cache.value_dim)
    _expect("sinks", sinks, heads)


def check_partial(partial: Partial | None, query: Tensor, pages: KvCache, sinks: Tensor | None) -> None:
    if partial is None:
        return
    if not 0 <= partial.stripe.number < partial.stripe.ways or sinks is not None:
        raise ValueError(f"Can't attend over {partial.stripe}: there is no such stripe, or each would count the sinks.")
    _expect("log-sum-exps", partial.lse, len(query), query.shape[1] // pages.shape.head_dim)


def _expect(name: str, x: Tensor | None, *shape: int) -> None:
    if x is not None and x.shape != shape:
        raise ValueError(f"The shape of the {name} is {list(x.shape)}, but it must be {list(shape)}.")
