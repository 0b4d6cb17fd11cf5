"""The two vae stages: an edit's picture to latents, and latents to a picture."""

from collections import defaultdict

import torch
from torch import Tensor

from adapter.work import ImageWork
from node.diffusion.families.family import Family
from node.diffusion.pixels import read_mask, read_picture, write_picture
from node.diffusion.stage_output import Tensors, pack, take, unpack
from node.diffusion.step import OVERFLOW, ImageResult, ImageRow

# A VAE's activations take kilobytes per pixel, and only small pictures gain from sharing a call.
_PIXELS_PER_CALL = 256 * 256


class Vae:
    def __init__(self, family: Family) -> None:
        self._family = family

    def warm_up(self) -> None:
        side = 4 * self._family.card.size_multiple
        self._decode([self._encode("image", torch.zeros(1, 3, side, side))["image.mean"]])

    def encode(self, rows: list[ImageRow]) -> list[ImageResult]:
        return [ImageResult(stage_output=pack(self._encode_work(row.work))) for row in rows]

    def decode(self, rows: list[ImageRow]) -> list[ImageResult]:
        results: dict[int, ImageResult] = {}
        by_size: defaultdict[tuple[int, int], list[tuple[int, Tensor]]] = defaultdict(list)
        for index, row in enumerate(rows):
            work = row.work
            try:
                latents = take(unpack(work.latents or row.stage_output), "latents", self._family.latent_shape(work))
            except ValueError as error:
                results[index] = ImageResult(error=str(error))
            else:
                by_size[work.width, work.height].append((index, latents))
        for (width, height), group in by_size.items():
            count = max(1, _PIXELS_PER_CALL // (width * height))
            for start in range(0, len(group), count):
                indices, batch = zip(*group[start : start + count], strict=True)
                results.update(zip(indices, self._decode(list(batch)), strict=True))
        return [results[index] for index in range(len(rows))]

    def _encode_work(self, work: ImageWork) -> Tensors:
        if work.image is None:
            raise ValueError("only an edit has a vae_encode stage")
        pixels = read_picture(work.image, work.width, work.height)
        tensors = self._encode("image", pixels)
        if work.mask is not None and self._family.reads_mask:
            tensors |= self._encode("masked", pixels * ~read_mask(work.mask, work.width, work.height))
        return tensors

    def _encode(self, name: str, pixels: Tensor) -> Tensors:
        # The denoise rank draws the sample, since it holds the request's generator.
        mean, deviation = self._family.encode_pixels(self._for_vae(pixels))
        return {f"{name}.mean": mean} | ({} if deviation is None else {f"{name}.deviation": deviation})

    def _decode(self, latents: list[Tensor]) -> list[ImageResult]:
        pixels = self._family.decode_latents(torch.cat([self._for_vae(each) for each in latents]))
        finite = pixels.isfinite().flatten(1).all(dim=1).tolist()
        pixels, flags = self._family.screen(pixels.nan_to_num())
        return [
            ImageResult(picture=write_picture(each, flagged)) if is_finite else ImageResult(error=OVERFLOW)
            for each, flagged, is_finite in zip(pixels, flags, finite, strict=True)
        ]

    def _for_vae(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._family.device, self._family.vae.dtype)
