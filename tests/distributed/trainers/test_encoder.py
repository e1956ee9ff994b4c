"""`--encoder`, with tiny models in a folder. It is here to share the import of transformers."""

import json
import sys

import numpy as np
import pytest

from gradward import ConfigError
from tests.data.scanner.sets import blobs, read, sentences

TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


def text_model(folder):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(sentences(20)[0]).split()))]
    BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(folder)
    model = BertModel(BertConfig(vocab_size=len(words), max_position_embeddings=32, **TINY))
    model.save_pretrained(folder)
    return model


def test_texts_and_images_get_features(alone, tmp_path):
    def script():
        from transformers import ViTConfig, ViTModel

        text_model(tmp_path / "text")
        texts = ["goal", "goal " * 999, *sentences(20)[0], "goal"]
        features = read(texts, encoder=tmp_path / "text")[1].features
        assert features.shape == (23, 8)
        assert np.allclose(features[0], features[-1], atol=1e-5)  # Their batches are padded differently.
        assert not np.allclose(features[0], features[2], atol=1e-2)

        ViTModel(ViTConfig(image_size=16, patch_size=8, **TINY)).save_pretrained(tmp_path / "images")
        settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
        (tmp_path / "images/preprocessor_config.json").write_text(json.dumps(settings))
        images = blobs(20)[0]
        as_bytes, as_floats = (
            read(x, encoder=tmp_path / "images")[1].features for x in (images, images / 255)
        )
        assert np.allclose(as_bytes, as_floats)
        assert len(np.unique(as_bytes, axis=0)) == 20
        with pytest.raises(ConfigError, match="does not take text"):
            read(texts, encoder=tmp_path / "images")

    alone(script)


def test_pickled_weights_and_a_model_with_code_are_refused(alone, tmp_path):
    def script():
        import torch

        torch.save(text_model(tmp_path / "pickled").state_dict(), tmp_path / "pickled/pytorch_model.bin")
        (tmp_path / "pickled/model.safetensors").unlink()
        text_model(tmp_path / "code")
        own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
        (tmp_path / "code/config.json").write_text(json.dumps(own))
        (tmp_path / "code/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        for name, cause in ("pickled", r"model\.safetensors"), ("code", "custom code"):
            with pytest.raises(ConfigError, match=cause):
                read(["goal"], encoder=tmp_path / name)
        assert not (tmp_path / "ran").exists()

    alone(script)


def test_without_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ConfigError, match=r"\[encoders\]"):
        read(["goal"], encoder="any")
