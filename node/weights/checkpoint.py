"""Tells what a checkpoint is, without loading it."""

import hashlib
import json
import struct
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import xxhash

from node.weights.config_files import read_json
from node.weights.formats.gguf.names import is_gguf, shards_of
from node.weights.pipeline_folder import PipelineFolder, components_of, index_of
from node.weights.sentence_modules import read_modules

# The model types that are served as encoders. The tests compare each with transformers.
ENCODERS = (
    *("bert", "camembert", "deberta-v2", "distilbert", "electra", "gte", "jina_embeddings_v3"),
    *("modernbert", "mpnet", "nomic_bert", "roberta", "xlm-roberta"),
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
SAMPLE_BYTES = 4096  # from three places in each tensor
# Rewritten by every save, whatever the weights.
_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version", "_diffusers_version")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path  # or a GGUF file: the first, if it is split
    draft: "Checkpoint | None" = None  # what --draft-model names

    @property
    def commit(self) -> str:
        """Of a checkpoint in the hub's cache."""
        return next(path.name for path in (self.folder, *self.folder.parents) if path.parent.name == "snapshots")

    @property
    def is_diffusion(self) -> bool:
        return index_of(self.folder) is not None

    @property
    def is_encoder(self) -> bool:
        config = read_json(self.folder / "config.json", optional=True) if self.folder.is_dir() else {}
        return config.get("model_type") in ENCODERS and not config.get("is_decoder")

    @property
    def has_tower(self) -> bool:
        """It is a text model that has a vision tower, and a processor for it."""
        if not any((self.folder / name).is_file() for name in PROCESSOR_FILES):
            return False
        return bool(read_json(self.folder / "config.json", optional=True).get("vision_config"))

    @property
    def is_eagle(self) -> bool:
        """An EAGLE head of any version. The authors' own configs name Llama's class, and a draft vocabulary."""
        config = read_json(self.folder / "config.json", optional=True) if self.folder.is_dir() else {}
        names = f"{config.get('architectures')} {config.get('speculators_model_type')}"
        return "eagle" in names.lower() or "draft_vocab_size" in config

    @property
    def is_cross_encoder(self) -> bool:
        """It scores a pair of texts, by a classification head or by sentence-transformers' modules."""
        if not self.is_encoder:
            return False
        if read_modules(self.folder)[1:]:
            options = read_json(self.folder / "config_sentence_transformers.json", optional=True)
            return options.get("model_type") == "CrossEncoder"
        return "ForSequenceClassification" in str(read_json(self.folder / "config.json").get("architectures"))

    @property
    def pipeline(self) -> PipelineFolder:
        return PipelineFolder(self.folder)

    def _files(self, pattern: str) -> list[Path]:
        parts = list(components_of(read_json(index))) if (index := index_of(self.folder)) else ["."]
        folders = {self.folder / part for part in parts}
        if self.is_encoder:
            folders |= {module.folder for module in read_modules(self.folder)}
        return sorted(path for folder in folders for path in folder.glob(pattern))

    @property
    def weight_files(self) -> list[Path]:
        return shards_of(self.folder) if is_gguf(self.folder) else self._files("*.safetensors")

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.weight_files)

    def checksum(self) -> str:
        """Covers every byte of the weights, so it shows an edit of a few rows too, and may read gigabytes."""
        return xxhash.xxh3_128_hexdigest(" ".join(map(_checksum, self.weight_files)).encode())

    def fingerprint(self) -> str:
        """Covers the configs and a sample of every tensor, which tells fine-tunes apart without reading gigabytes."""
        if is_gguf(self.folder):
            return _gguf_fingerprint(self.folder)
        digest = hashlib.sha256()
        for path in self._files("config.json") + self._files("scheduler_config.json"):
            config = {key: value for key, value in read_json(path).items() if key not in _INCIDENTAL_KEYS}
            digest.update(json.dumps(config, sort_keys=True).encode())
        names = [path.relative_to(self.folder).as_posix() for path in self._files("*.safetensors")]
        for sample in sorted(sample for name in weights_to_use(names) for sample in _samples(self.folder / name)):
            digest.update(sample)
        return digest.hexdigest()[:16]


def _checksum(path: Path) -> str:
    if (blob := path.resolve()).parent.name == "blobs":  # the hub's cache names each file by a hash of its bytes
        return blob.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _samples(path: Path) -> list[bytes]:
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        spans = {name: tensor["data_offsets"] for name, tensor in header.items()}
        return [_sample(file, name, 8 + length + start, end - start) for name, (start, end) in spans.items()]


def _sample(file: BinaryIO, label: str, start: int, length: int) -> bytes:
    digest, size = hashlib.sha256(label.encode()), min(SAMPLE_BYTES, length)
    for offset in (0, (length - size) // 2, length - size):
        file.seek(start + offset)
        digest.update(file.read(size))
    return digest.digest()


def _gguf_fingerprint(path: Path) -> str:
    from node.weights.formats.gguf.header import read_header  # it imports torch, which the engine never does

    header = read_header(path)
    digest = hashlib.sha256(header.digest)
    for name, tensor in sorted(header.tensors.items()):
        with tensor.path.open("rb") as file:
            digest.update(_sample(file, f"{name} {tensor.kind.name} {tensor.shape}", tensor.start, tensor.nbytes))
    return digest.hexdigest()[:16]


def weights_to_use(names: list[str]) -> list[str]:
    """Of each folder, the plain weights, or else their float16 variant."""
    folders: dict[PurePosixPath, list[str]] = {}
    for name in names:
        folders.setdefault(PurePosixPath(name).parent, []).append(name)
    chosen = []
    for group in folders.values():
        usual = [name for name in group if PurePosixPath(name).name.startswith(("model", "diffusion_pytorch_model"))]
        plain = [name for name in usual if PurePosixPath(name).name.count(".") == 1]
        chosen += plain or [name for name in usual if ".fp16" in name] or group
    return chosen
