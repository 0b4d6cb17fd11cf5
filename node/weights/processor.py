"""Loads a checkpoint's processor for pictures alone, on transformers' Pillow back ends.

torchvision's builds fit only some builds of torch, and ranks with and without it would resize differently.
"""

import importlib
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import transformers
from transformers.processing_utils import ProcessorMixin
from transformers.utils.import_utils import is_torchvision_available

from node.weights.config_files import without_bom

_UNUSED = ("video_processor", "feature_extractor", "audio_processor")


def load_processor(folder: Path, *, remote: bool) -> Any:
    if not is_torchvision_available():
        _free_pixtral()
    # A part that is given is not loaded. A processor would refuse the stand-ins for their class.
    with without_bom(folder) as readable, mock.patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        pictures = transformers.AutoImageProcessor.from_pretrained(readable, backend="pil", trust_remote_code=remote)
        parts = {"image_processor": pictures, **dict.fromkeys(_UNUSED, False)}
        return transformers.AutoProcessor.from_pretrained(readable, trust_remote_code=remote, **parts)


def _free_pixtral() -> None:
    """Its processor asks for torchvision only to import a function that the Pillow back end has too."""
    package = "transformers.models.pixtral"
    pillow = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(f"{package}.image_processing_pixtral", pillow)
    processor = importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    vars(sys.modules[package])["PixtralProcessor"] = vars(sys.modules["transformers"])["PixtralProcessor"] = processor
