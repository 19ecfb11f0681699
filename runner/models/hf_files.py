"""Reads the config and preprocessing settings in a transformers model's directory or repository."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from runner.data.text.tokenizer_files import TOKENIZER
from runner.errors import UserError
from runner.system.process import silence_logger

IMAGE_KEYS = {"image_size", "channels", "mean", "std"}
INSTALL_COMMAND = 'pip install "anytime-runner[hf]", or in a clone, pip install ".[hf]"'


def import_transformers() -> Any:
    try:
        import transformers  # not at the top: it is an extra, and Python 3.12 ignores __lazy_modules__
    except ImportError:
        raise UserError(f"model=hf needs transformers. Install it with: {INSTALL_COMMAND}") from None
    return transformers


@contextmanager
def translate_load_errors(name: str) -> Iterator[None]:
    """Raise `UserError` for any failure to load `name`. Also silence transformers' log, which repeats the header."""
    try:
        with silence_logger("transformers"):
            yield
    except Exception as error:  # transformers and the Hub client have no narrower common base class
        cause = " ".join(" ".join(str(error).strip().splitlines()[:2]).split())
        if "trust_remote_code" in str(error):
            cause = "it runs custom code. If you have read that code, set model.trust_remote_code=true"
        elif isinstance(error, OSError) and not Path(name).expanduser().exists():
            cause = f"there is no such directory, and the download from the Hub failed. {cause}"
        raise UserError(f"cannot load {name}: {cause}") from None


@dataclass(frozen=True)
class PretrainedFiles:
    name: str
    revision: str | None
    trust_remote_code: bool

    @property
    def location(self) -> str:
        return str(Path(self.name).expanduser()) if self.name.startswith("~") else self.name

    @property
    def load_options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def read_config_dict(self) -> dict[str, Any]:
        auto_class = import_transformers().PreTrainedConfig
        with translate_load_errors(self.name):
            values, _ = auto_class.get_config_dict(self.location, revision=self.revision)
        return {key: value for key, value in values.items() if not key.startswith("_")}

    def load_config(self, overrides: dict[str, Any]) -> Any:
        auto_class = import_transformers().AutoConfig
        if self.name.startswith(("/", ".", "~")) and not Path(self.location, "config.json").is_file():
            raise UserError(f"model.name={self.name} is not a directory with a config.json")
        if nested_keys := [key for key, value in overrides.items() if isinstance(value, dict)]:
            saved = self.read_config_dict()  # transformers would replace a nested config, and not merge into it
            overrides = overrides | {key: (saved.get(key) or {}) | overrides[key] for key in nested_keys}
        with translate_load_errors(self.name):
            config, unused = auto_class.from_pretrained(
                self.location, return_unused_kwargs=True, **self.load_options, **overrides
            )
        if unknown_keys := [key for key in overrides if key in unused and not key.endswith("_implementation")]:
            raise UserError(f"there is no key model.config.{unknown_keys[0]}: the config of {self.name} lacks it")
        return config

    def get_auto_class(self, config: Any, for_text: bool) -> Any:
        transformers = import_transformers()
        if for_text:
            auto_class, mapping = transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        else:
            auto_class = transformers.AutoModelForImageClassification
            mapping = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        is_supported = type(config) in mapping or auto_class.__name__ in getattr(config, "auto_map", {})
        if not is_supported or getattr(config, "is_encoder_decoder", False):  # only its decoder would load
            data, kind = ("text", "causal language model") if for_text else ("images", "image classifier")
            raise UserError(f"the data is {data}, and {self.name} is no {kind}: its type is {config.model_type}")
        return auto_class

    def read_local_generation_config(self) -> Any:
        """Read it from the model's directory or the Hub's cache, without the network. Return None if it is absent."""
        config_class = import_transformers().GenerationConfig
        with silence_logger("transformers"), suppress(OSError, ValueError):
            return config_class.from_pretrained(self.location, revision=self.revision, local_files_only=True)
        return None

    def has_file(self, file: str) -> bool:
        cached_file = import_transformers().utils.cached_file
        with translate_load_errors(self.name):
            path = cached_file(self.location, file, revision=self.revision, _raise_exceptions_for_missing_entries=False)
        return bool(path)


def infer_dataset_values(
    keys: set[str], name: str, revision: str | None = None, trust_remote_code: bool = False, **_: Any
) -> dict[str, Any]:
    """Return the values that the model `name` requires for `keys`, the dataset keys that are set to auto."""
    files, values = PretrainedFiles(name, revision, trust_remote_code), {}
    if "tokenizer" in keys:
        files.get_auto_class(files.load_config({}), for_text=True)
        if not files.has_file(TOKENIZER):
            raise UserError(
                f"{name} has no tokenizer.json, so set dataset.tokenizer."
                " AutoTokenizer's save_pretrained converts an older format to that file"
            )
        values["tokenizer"] = name
    if image_keys := keys & IMAGE_KEYS:
        image_values = _infer_image_values(files)
        if "image_size" in image_keys and not image_values["image_size"]:
            raise UserError(f"{name} does not declare its image size, so set dataset.image_size")
        values |= {key: image_values[key] for key in image_keys}
    return values


def _infer_image_values(files: PretrainedFiles) -> dict[str, Any]:
    """Infer `mean` and `std` from the output for a black and a white image, since processors' key names vary."""
    config, auto_class = files.load_config({}), import_transformers().AutoImageProcessor
    files.get_auto_class(config, for_text=False)
    channels = getattr(config, "num_channels", None) or getattr(config, "pretrained_cfg", {}).get("input_size", [3])[0]
    if not hasattr(config, "pretrained_cfg") and not files.has_file("preprocessor_config.json"):
        return {"image_size": getattr(config, "image_size", None), "channels": channels, "mean": None, "std": None}
    with translate_load_errors(files.name):
        processor = auto_class.from_pretrained(files.location, **files.load_options)
        image_values = [Image.new("L" if channels == 1 else "RGB", (64, 64), colour) for colour in ("black", "white")]
        pixels = processor(image_values, return_tensors="pt")["pixel_values"].double()  # (2, channels, height, width)
    black, white = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2]
    mean, std = (
        [round(value, 5) + 0.0 for value in (numerator / (white - black)).tolist()] for numerator in (-black, 1)
    )
    return {"image_size": pixels.shape[-1], "channels": len(mean), "mean": mean, "std": std}
