"""Where a Hugging Face folder keeps each tensor."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import read_json

INDEX = "model.safetensors.index.json"
DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64"}


class Stored(NamedTuple):
    path: Path
    start: int  # in bytes, from the start of the file
    size: int
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]


def list_tensors(folder: Path) -> dict[str, Stored]:
    """Every tensor, file by file and in the order of their bytes."""
    tensors: dict[str, Stored] = {}
    for path in _weight_files(folder):
        try:
            safe_open(path, "np")  # checks the header, but does not tell the offsets
            with open(path, "rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                data = file.tell()
        except (OSError, SafetensorError) as error:
            raise MoeExtError(
                f"Cannot read {path} ({error}). Pass a complete safetensors checkpoint."
            ) from None
        header.pop("__metadata__", None)
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if name in tensors:
                raise MoeExtError(
                    f"{tensors[name].path} and {path.name} both hold {name}. Save the model again, "
                    "in an empty folder."
                )
            start, end = entry["data_offsets"]
            shape = tuple(entry["shape"])
            tensors[name] = Stored(path, data + start, end - start, entry["dtype"], shape)
    return tensors


def fingerprint(folder: Path, *, every_tensor: bool = True) -> str:
    """Tells models apart quickly, by the config, each file's end and each tensor's start."""
    digest = hashlib.sha256(json.dumps(read_json(folder / "config.json"), sort_keys=True).encode())
    files = sorted(folder.glob("*.safetensors"))
    spans = [(path, max(path.stat().st_size - 2**16, 0), 2**16) for path in files]
    if every_tensor:
        spans += [(x.path, x.start, min(x.size, 2**12)) for x in list_tensors(folder).values()]
    for path, start, size in spans:
        with open(path, "rb") as file:
            file.seek(start)
            digest.update(file.read(size))
    return digest.hexdigest()


def _weight_files(folder: Path) -> list[Path]:
    if not (index := folder / INDEX).exists():
        return [folder / "model.safetensors"]
    content = read_json(index)
    if not isinstance(content, dict) or not isinstance(content.get("weight_map"), dict):
        raise MoeExtError(f"{index} has no weight_map. Download the model again.")
    names = sorted({Path(str(name)) for name in content["weight_map"].values()})
    # An export writes files of the same names.
    if outside := [name for name in names if name.is_absolute() or ".." in name.parts]:
        raise MoeExtError(
            f"{index} names {outside[0]!s:.200}, outside its folder. Move or link that file into "
            "the folder, and give its plain name."
        )
    return [folder / name for name in names]
