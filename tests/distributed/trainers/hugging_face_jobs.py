"""Small jobs for the Transformers Trainer. Only ranks import this."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, Trainer, TrainingArguments

from tests.distributed.trainers.regression import STEPS, network, samples, spoiled


class Model(nn.Module):
    def __init__(self, bad):
        super().__init__()
        self.net, self.unused, self.bad = network(), nn.Linear(2, 2), bad

    def forward(self, x, labels):
        return {"loss": spoiled(nn.functional.mse_loss(self.net(x).float(), labels), self.bad)}


def trainer(folder, bad=False, **keywords):
    usual = {
        "use_cpu": True,
        "max_steps": STEPS,
        "per_device_train_batch_size": 16,
        "learning_rate": 0.02,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": "none",
    }
    data = [{"x": x, "labels": y} for x, y in samples()]
    return Trainer(Model(bad), TrainingArguments(str(folder), **usual | keywords), train_dataset=data)


def save_tiny_language_model(folder):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"n_positions": 64, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = GPT2Config(vocab_size=len(letters), bos_token_id=0, eos_token_id=0, **sizes)
    GPT2LMHeadModel(config).save_pretrained(folder)
