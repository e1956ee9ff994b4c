"""Features from a model: given as an array, or computed in batches by a function or a pretrained encoder."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.text import printable
from gradward._data.readers.arrays import as_array, as_numbers, is_tensor
from gradward._data.readers.source import Form, Item

_BATCH = 64

_MAX_TOKENS = 512
_ENCODER_BATCH = 16
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
_EXAMPLES = {"images": "facebook/dinov2-small", "text": "sentence-transformers/all-MiniLM-L6-v2"}


class FeatureCollector:
    """Collects a feature vector for each sample, from an array or from a model that is called in batches."""

    def __init__(
        self, count: int, model: Callable[[list[Item]], Any] | None = None, given: Any = None
    ) -> None:
        self._count, self._model = count, model
        self._waiting: dict[int, Item] = {}
        self._seen: list[int] = []
        self._rows = None if model else _feature_matrix(given, count)

    def add(self, position: int, item: Item) -> None:
        self._seen.append(position)
        if self._model:
            self._waiting[position] = item
            if len(self._waiting) == _BATCH:
                self._flush()

    def finish(self) -> dict[int, str]:
        """The positions whose features cannot be used, and why."""
        self._flush()
        if self._rows is None:
            return {}
        finite = np.asarray(np.isfinite(self._rows).all(axis=1))
        return {at: "Its features are NaN or infinite." for at in self._seen if not finite[at]}

    def of(self, positions: Sequence[int]) -> NDArray[np.float32] | None:
        if self._rows is None or len(positions) == self._count:
            return self._rows
        return self._rows[list(positions)]

    def _flush(self) -> None:
        if not (self._model and self._waiting):
            return
        rows = _feature_matrix(self._model(list(self._waiting.values())), len(self._waiting))
        if self._rows is None:
            self._rows = np.zeros((self._count, rows.shape[1]), np.float32)
        if rows.shape[1] != self._rows.shape[1]:
            raise ConfigError(
                f"features gave {self._rows.shape[1]:,} values a sample, then {rows.shape[1]:,}. "
                "Pool them to one width."
            )
        self._rows[list(self._waiting)] = rows
        self._waiting.clear()


def _feature_matrix(given: Any, count: int) -> NDArray[np.float32]:
    try:
        rows = as_numbers(given)
    except ArtefactError:
        raise ConfigError(f"features must give an array or a tensor, not a {type(given).__name__}.") from None
    if rows.shape[:1] != (count,) or not rows.size:
        raise ConfigError(f"features must have one row for each of {count:,} samples, not {rows.shape}.")
    with np.errstate(over="ignore"):
        return rows.reshape(count, -1).astype(np.float32, copy=False)


def batch_caller(function: Callable[[Any], Any], tensors: bool) -> Callable[[list[Item]], Any]:
    """Wraps the user's model. Arrays of one shape are stacked, as tensors if the data or model uses torch."""

    def call(items: list[Item]) -> Any:
        batch: Any = [item.value if item.given is None else item.given for item in items]
        if all(isinstance(each, np.ndarray | list) or is_tensor(each) for each in batch):
            arrays = [as_array(each) for each in batch]
            batch = np.stack(arrays) if len({each.shape for each in arrays}) == 1 else arrays
        if "torch" not in sys.modules:
            return function(batch)
        import torch

        module = function if isinstance(function, torch.nn.Module) else None
        if isinstance(batch, np.ndarray) and (tensors or module is not None):
            batch = torch.from_numpy(batch)
            if module is not None and (weight := next(module.parameters(), None)) is not None:
                batch = batch.to(weight.device, weight.dtype if batch.is_floating_point() else None)
        with torch.no_grad(), _eval_mode(module):
            try:
                return function(batch)
            except (AttributeError, RuntimeError, TypeError) as error:
                if module is None:
                    raise
                raise _model_error(batch, error) from error

    return call


def _model_error(batch: Any, error: Exception) -> ConfigError:
    if is_tensor(batch):
        given = f"a {batch.dtype} tensor of shape {tuple(batch.shape)}"
    else:
        given = f"a list of {type(batch[0]).__name__} objects"
    return ConfigError(
        f"The model failed on {given}: {printable(str(error)[:200]).rstrip('.')}. Scan a dataset that "
        "gives what the model takes, or give as `features` a function that prepares the batch."
    )


@contextlib.contextmanager
def _eval_mode(module: Any) -> Iterator[None]:
    """Keeps dropout from blurring the features, and the suspect data from moving BatchNorm's statistics."""
    modes = {} if module is None else {part: part.training for part in module.modules()}
    for part in modes:
        part.training = False
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def load_encoder(name: str, form: Form) -> Callable[[list[Item]], Any]:
    """A pretrained model from Hugging Face as a feature extractor: safetensors only, and no remote code."""
    if form == "table":
        raise ConfigError("An encoder takes images or text, and this data is a table of numbers.")
    model, prepare = _load_pretrained(name, form)
    import torch

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model.to(device).eval()

    def encode(items: list[Item]) -> Any:
        if form == "text":
            texts = [item.value.encode(errors="replace").decode() for item in items]
            longest = min(_MAX_TOKENS, prepare.model_max_length, _max_positions(model))
            inputs = prepare(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        else:
            inputs = prepare(images=[_as_rgb(item.value) for item in items], return_tensors="pt")
        try:
            with torch.inference_mode():
                return _mean_pool(model(**inputs.to(device)), inputs.get("attention_mask")).cpu()
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise ConfigError(
                f"{printable(name)} does not work as an encoder: {_cause(error)}. Try {_EXAMPLES[form]}."
            ) from error

    return lambda items: torch.cat(
        [encode(items[at : at + _ENCODER_BATCH]) for at in range(0, len(items), _ENCODER_BATCH)]
    )


def text_encoder(name: str) -> Callable[[Sequence[str]], NDArray[np.float32]]:
    encode = load_encoder(name, "text")
    return lambda texts: _feature_matrix(encode([Item(0, text) for text in texts]), len(texts))


def _load_pretrained(name: str, form: Form) -> tuple[Any, Any]:
    try:
        import transformers
    except ImportError:
        raise ConfigError("An encoder needs an extra: pip install 'gradward[encoders]'") from None
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    example = f"For {form}, try {_EXAMPLES[form]}."
    preparer: Any = transformers.AutoTokenizer if form == "text" else AutoImageProcessor
    try:
        with _without_conversion():
            # Without `attn_implementation`, the model's configuration could name a kernel to download.
            model = transformers.AutoModel.from_pretrained(
                name,
                use_safetensors=True,
                trust_remote_code=False,
                dtype="float32",
                attn_implementation="eager",
            )
            if model.config.is_encoder_decoder:
                model = model.get_encoder()
            elif hasattr(model, "vision_model") and hasattr(model, "text_model"):
                model = model.text_model if form == "text" else model.vision_model
            if model.main_input_name != ("input_ids" if form == "text" else "pixel_values"):
                raise ValueError(f"it does not take {form}")
            prepare = preparer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub, safetensors and transformers share no base class.
        raise ConfigError(
            f"Cannot load the encoder {printable(name)}: {_cause(error)}. It must be a Hugging Face model "
            f"or a folder, with safetensors weights and no code of its own. {example}"
        ) from None
    if form == "text" and prepare.pad_token is None:
        prepare.pad_token = prepare.eos_token
    return model, prepare


@contextlib.contextmanager
def _without_conversion() -> Iterator[None]:
    """Keeps transformers from asking the hub to convert pickled weights, which opens a pull request."""
    before = os.environ.get(_NO_CONVERSION)
    os.environ[_NO_CONVERSION] = "1"
    try:
        yield
    finally:
        del os.environ[_NO_CONVERSION]
        if before is not None:
            os.environ[_NO_CONVERSION] = before


def _cause(error: Exception) -> str:
    return printable(" ".join(str(error).split())[:300]).rstrip(".")


def _max_positions(model: Any) -> int:
    """The most tokens that the model takes. RoBERTa reserves two of its positions."""
    return int(getattr(model.config, "max_position_embeddings", _MAX_TOKENS + 2)) - 2


def _as_rgb(value: Any) -> Image.Image:
    if isinstance(value, Image.Image):
        if not value.mode.startswith(("I", "F")):
            return value.convert("RGB")
        value = np.asarray(value)[..., None]
    if value.dtype != np.uint8:
        value = value.astype(np.float64)
        low, high = value.min(), value.max()
        if low >= 0 and high <= 255:
            low, high = 0, 1 if high <= 1 else 255
        value = ((value - low) * 255 / (high - low or 1)).round().astype(np.uint8)
    return Image.fromarray(np.broadcast_to(value, (*value.shape[:2], 3)).copy())


def _mean_pool(output: Any, mask: Any) -> Any:
    """The mean over tokens or pixels. A pooler's weights are often missing from a checkpoint."""
    states = output.last_hidden_state
    if states.ndim == 4:
        return states.mean((2, 3))
    if mask is None:
        return states.mean(1)
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
