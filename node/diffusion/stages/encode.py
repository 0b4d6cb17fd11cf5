"""The encode stage: prompts to embeddings."""

import torch

from adapter.work import ImageWork
from node.diffusion.families.family import Family
from node.diffusion.stage_output import Tensors, nest, pack, unpack
from node.diffusion.step import ImageResult, ImageRow

_TEXTS_PER_CALL = 8  # bounds the activations of a large encoder


class Encoder:
    def __init__(self, family: Family) -> None:
        self._family = family
        # Only the empty prompt is cached, so that timing can't reveal one client's prompt to another.
        self._empty: Tensors | None = None
        self._empty_lora = ""  # the digest of the adapter that encoded it

    def warm_up(self) -> None:
        self._encode([""])

    def run(self, rows: list[ImageRow]) -> list[ImageResult]:
        if rows and (lora := rows[0].work.lora) != self._empty_lora:
            self._empty, self._empty_lora = None, lora
        texts = [self._texts(row.work) for row in rows]
        encoded = self._encode([text for sides in texts for text in sides.values() if text is not None])
        return [self._result(row, sides, encoded) for row, sides in zip(rows, texts, strict=True)]

    def _texts(self, work: ImageWork) -> dict[str, str | None]:
        if self._family.cfg_scale(work) is None:
            return {"prompt": work.prompt}
        return {"prompt": work.prompt, "negative": self._family.negative_text(work)}

    def _encode(self, texts: list[str]) -> dict[str, Tensors]:
        encoded = {} if self._empty is None else {"": self._empty}
        new = [text for text in dict.fromkeys(texts) if text not in encoded]
        for start in range(0, len(new), _TEXTS_PER_CALL):
            batch = new[start : start + _TEXTS_PER_CALL]
            encoded.update(zip(batch, self._family.encode(batch), strict=True))
        self._empty = encoded.get("")
        return encoded

    def _result(self, row: ImageRow, texts: dict[str, str | None], encoded: dict[str, Tensors]) -> ImageResult:
        try:
            tensors = {} if row.work.image is None else unpack(row.stage_output)  # pass on an edit's latents
        except ValueError as error:
            return ImageResult(error=str(error))
        for side, text in texts.items():
            if text is None:
                tensors |= nest(side, {name: torch.zeros_like(each) for name, each in encoded[row.work.prompt].items()})
            else:
                tensors |= nest(side, encoded[text])
        return ImageResult(stage_output=pack(tensors))
