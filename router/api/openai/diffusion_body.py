"""The fields that images and videos have in common."""

import math
import re
from typing import Annotated, Any

from msgspec import Meta

from adapter.card import ImageCard
from router import limits
from router.api.body import Body
from router.errors import invalid
from router.generate.options import Priority
from router.settings import ImageLimits

Prompt = Annotated[str, Meta(max_length=limits.IMAGE_PROMPT_LENGTH)]
Scale = Annotated[float, Meta(ge=0, le=100)]
Percent = Annotated[int, Meta(ge=0, le=100)]

_SIZE = re.compile(r"\s*([0-9]{1,9})\s*[xX*\u00d7]\s*([0-9]{1,9})\s*")


class DiffusionBody(Body, kw_only=True):
    prompt: Prompt
    size: str = "auto"
    width: int | None = None
    height: int | None = None
    negative_prompt: Prompt | None = None
    num_inference_steps: Annotated[int, Meta(ge=1)] | None = None
    guidance_scale: Scale | None = None
    true_cfg_scale: Scale | None = None
    seed: int | None = None
    priority: Priority = 0

    def _options(self, card: ImageCard, **more: object) -> dict[str, Any]:
        """The optional fields of the work, each of which the model must honour if it is given."""
        options: dict[str, Any] = {
            "negative_prompt": self.negative_prompt,
            "guidance_scale": self.guidance_scale,
            "true_cfg_scale": self.true_cfg_scale,
            **more,
        }
        for name, value in options.items():
            # Forms and UIs send an empty negative prompt for none.
            if value == "" and name not in card.options:
                options[name] = None
            elif value is not None:
                require(card, name, name)
        return options

    def _steps(self, card: ImageCard, most: int, factor: float = 1.0) -> int:
        """`factor` scales the model's default."""
        steps = self.num_inference_steps
        if steps is None:
            return min(math.ceil(card.steps * factor), card.max_steps, most)
        if steps > most:
            raise invalid("num_inference_steps", f"is {steps}, and the limit is {most}.")
        if steps > card.max_steps:
            raise invalid(
                "num_inference_steps", f"is {steps}, but this model's sampler takes at most {card.max_steps}."
            )
        return steps

    def _size(self, card: ImageCard, bounds: ImageLimits) -> tuple[int, int] | None:
        if self.size != "auto":
            match = _SIZE.fullmatch(self.size)
            if match is None:
                raise invalid(
                    "size", f'is {self.size[:40]!r}. Give "auto" or WIDTHxHEIGHT, as in "{card.width}x{card.height}".'
                )
            width, height = int(match[1]), int(match[2])
            for name, given, side in (("width", self.width, width), ("height", self.height, height)):
                if given not in (None, side):
                    raise invalid(name, f"is {given}, but `size` is {self.size}. Give one of them.")
            params = ("size", "size")
        elif self.width is None and self.height is None:
            return None
        else:
            width = card.width if self.width is None else self.width
            height = card.height if self.height is None else self.height
            params = ("height" if self.width is None else "width", "width" if self.height is None else "height")
        for param, side in zip(params, (width, height), strict=True):
            asked = f"asks for {width}x{height}"
            if side <= 0 or side % card.size_multiple:
                raise invalid(param, f"{asked}, but each side must be a positive multiple of {card.size_multiple}.")
            if side > bounds.side or width * height > bounds.pixels:
                raise invalid(param, f"{asked}, and the limits are {bounds.side} a side and {bounds.pixels} pixels.")
        return width, height


def require(card: ImageCard, option: str, param: str) -> None:
    if option not in card.options:
        raise invalid(param, "is not supported by this model.", "unsupported_parameter")


def fit(card: ImageCard, bounds: ImageLimits, width: int, height: int) -> tuple[int, int]:
    """A size that nobody asked for, scaled down to the limits and rounded down to what the model takes."""
    area = min(max(card.width * card.height, 1024 * 1024), bounds.pixels)
    scale = min(1.0, math.sqrt(area / (width * height)), bounds.side / max(width, height))
    unit = card.size_multiple
    return max(int(width * scale) // unit, 1) * unit, max(int(height * scale) // unit, 1) * unit
