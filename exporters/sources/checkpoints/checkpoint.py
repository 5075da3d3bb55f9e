"""A checkpoint, wherever it lies: a file, a transformers folder, or a name on the Hugging Face hub."""

import os
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec

from edgecal.exporters.sources.checkpoints.torch_files import Tensor, load_torch_file
from edgecal.exporters.sources.checkpoints.ultralytics_files import PickledModel
from edgecal.exporters.sources.checkpoints.weights import Loader, Weights
from edgecal.exporters.sources.naming import HUB_FILE, is_hub_name
from edgecal.runtime.common.files import PathLike, decode_json, read_text
from edgecal.runtime.errors import EdgecalError, needs_extra

_CONFIG = "config.json"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# In every published CLIP, OWL-ViT's towers included.
_CHANNELS_PER_HEAD = 64


class TowerConfig(msgspec.Struct, frozen=True):
    """What the shapes of a CLIP tower's weights do not tell."""

    num_attention_heads: int | None = None
    hidden_act: str = "quick_gelu"

    def heads(self, width: int) -> int:
        return self.num_attention_heads or max(width // _CHANNELS_PER_HEAD, 1)


class Config(TowerConfig, frozen=True):
    """A folder's config.json. That of a text tower alone has the tower's fields at the top."""

    model_type: str = ""
    vision_config: TowerConfig = TowerConfig()
    text_config: TowerConfig | None = None


class Checkpoint:
    """Nothing is read or downloaded until it is asked for."""

    def __init__(self, name: PathLike) -> None:
        self.name = os.fspath(name)
        self._repository = self.name if is_hub_name(name) else None
        self.is_folder = self._repository is not None or os.path.isdir(name)  # noqa: PTH112 (never raises)

    def file(self, name: str, download: bool = True) -> Path | None:
        """One of the folder's files, if it has that one."""
        if self._repository:
            return _from_hub(self._repository, name, download)
        return Path(self.name, name) if self.is_folder and Path(self.name, name).is_file() else None

    @cached_property
    def config(self) -> Config:
        if not self.is_folder:
            return Config()
        path = self.file(_CONFIG)
        if path is None:
            raise self._lacks(_CONFIG)
        return decode_json(read_text(path, "configuration"), Config, str(path))

    @cached_property
    def path(self) -> Path:
        """The file with the weights."""
        if self.name.startswith(HUB_FILE):
            owner, _, rest = self.name.removeprefix(HUB_FILE).partition("/")
            repository, _, name = rest.partition("/")
            path = _from_hub(f"{owner}/{repository}", name, download=True)
        elif self.is_folder:
            # Look in the cache for both names first, so that a second export asks the hub nothing.
            found = (self.file(name, download) for download in (False, True) for name in _WEIGHT_FILES)
            path = next(filter(None, found), None)
        elif os.path.isfile(self.name):  # noqa: PTH113 (never raises)
            path = Path(self.name)
        else:
            raise EdgecalError(f"Cannot read the model {self.name}: there is no such file or folder.")
        if path is None:
            raise self._lacks(" or ".join(_WEIGHT_FILES) if self.is_folder else "the file")
        return path

    @cached_property
    def ultralytics(self) -> PickledModel:
        return PickledModel.find(self._saved)

    @cached_property
    def weights(self) -> Weights:
        if self.path.suffix.lower() == ".safetensors":
            return Weights(_safetensors(self.path), self.name)
        saved = self._saved if isinstance(self._saved, dict) else {}
        # In an official training checkpoint this holds the averaged weights, and `ema_state_dict` does not.
        state = saved["state_dict"] if isinstance(saved.get("state_dict"), dict) else saved
        tensors = {str(name).removeprefix("module."): x for name, x in state.items() if isinstance(x, Tensor)}
        return Weights(self.ultralytics.tensors or tensors, self.name)

    @cached_property
    def _saved(self) -> Any:
        return None if self.path.suffix.lower() == ".safetensors" else load_torch_file(self.path)

    def _lacks(self, what: str) -> EdgecalError:
        if self._repository or self.name.startswith(HUB_FILE):
            return EdgecalError(
                f"{self.name} is not a file or folder here, and {what} could not be fetched by that name "
                "from the Hugging Face hub. Check the name and the connection, or download the model "
                "elsewhere and give its path."
            )
        return EdgecalError(
            f"The folder {self.name} has no {what}. Name a model's file, or a folder that transformers saved."
        )


def _from_hub(repository: str, name: str, download: bool) -> Path | None:
    with needs_extra("checkpoints", "Fetching a model by name"):
        import huggingface_hub
    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, name)
        if isinstance(cached, str):
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(repository, name)) if download else None
    except Exception as error:  # The client and its HTTP library share no base class.
        if isinstance(error, OSError) and error.errno is not None:
            raise EdgecalError(f"Cannot download {name} of {repository}: {error}.") from error
        return None


def _safetensors(path: Path) -> dict[str, Loader]:
    with needs_extra("checkpoints", "Reading a .safetensors file"):
        from safetensors import SafetensorError, safe_open
    try:
        file = safe_open(path, "numpy")
    except (SafetensorError, OSError) as error:
        raise EdgecalError(
            f"{path} is cut short or is not a safetensors file ({error}). Download it again; "
            "in a clone of a repository, run 'git lfs pull'."
        ) from error
    return {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118 (not a dictionary)
