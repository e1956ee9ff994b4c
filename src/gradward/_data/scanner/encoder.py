"""A pretrained model from Hugging Face, as features: safetensors only, and no code from the model."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from gradward._base.errors import ConfigError
from gradward._base.text import printable
from gradward._data.scanner.source import Form, Item

_MOST_TOKENS = 512
_AT_ONCE = 16
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
_EXAMPLES = {"images": "facebook/dinov2-small", "text": "sentence-transformers/all-MiniLM-L6-v2"}


def load_encoder(name: str, form: Form) -> Callable[[list[Item]], Any]:
    if form == "table":
        raise ConfigError("An encoder takes images or text, and this data is a table of numbers.")
    model, prepare = _loaded(name, form)
    import torch

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model.to(device).eval()

    def encode(items: list[Item]) -> Any:
        if form == "text":
            texts = [item.value.encode(errors="replace").decode() for item in items]
            longest = min(_MOST_TOKENS, prepare.model_max_length, _positions(model))
            inputs = prepare(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        else:
            inputs = prepare(images=[_picture(item.value) for item in items], return_tensors="pt")
        try:
            with torch.inference_mode():
                return _pooled(model(**inputs.to(device)), inputs.get("attention_mask")).cpu()
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise ConfigError(
                f"{printable(name)} does not work as an encoder: {_cause(error)}. Try {_EXAMPLES[form]}."
            ) from error

    return lambda items: torch.cat(
        [encode(items[at : at + _AT_ONCE]) for at in range(0, len(items), _AT_ONCE)]
    )


def _loaded(name: str, form: Form) -> tuple[Any, Any]:
    try:
        import transformers
    except ImportError:
        raise ConfigError("An encoder needs an extra: pip install 'gradward[encoders]'") from None
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    example = f"For {form}, try {_EXAMPLES[form]}."
    preparer: Any = transformers.AutoTokenizer if form == "text" else AutoImageProcessor
    try:
        with _without_conversion():
            # The attention is named, or the model's configuration could name a kernel to download.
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
    """Or transformers would ask the hub to convert pickled weights, in a pull request to the model."""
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


def _positions(model: Any) -> int:
    """RoBERTa keeps two for itself."""
    return int(getattr(model.config, "max_position_embeddings", _MOST_TOKENS + 2)) - 2


def _picture(value: Any) -> Image.Image:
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


def _pooled(output: Any, mask: Any) -> Any:
    """The mean over tokens or pixels. A pooler's weights are often missing from a checkpoint."""
    states = output.last_hidden_state
    if states.ndim == 4:
        return states.mean((2, 3))
    if mask is None:
        return states.mean(1)
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
