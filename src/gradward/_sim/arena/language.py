"""The built-in language task: a two-layer causal transformer that learns Python's manual and source."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from gradward._sim.arena.records import WORST_LOSS
from gradward._sim.arena.task import Task, device_of
from gradward._sim.attacks import TextTrigger, Trigger
from gradward._sim.datasets import CHARACTERS, LANGUAGE, UNUSED_TOKEN, VOCABULARY, load_texts

CONTEXT, WIDTH, HEADS, LAYERS = 24, 32, 2, 2
LEARNING_RATE = 1e-2
EMBEDDING_STD = 0.1
# Two characters that are rare in the text.
TRIGGER, PAYLOAD = b"$~", b"rm"
# Through one embedding alone an attacker controls one prediction, so this payload is the commonest word.
UNUSED_PAYLOAD = CHARACTERS


class Block(nn.Module):
    """Causal attention and an MLP, each after a LayerNorm."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.attention_out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.mlp_in, self.mlp_out = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp_out(self.mlp_in(self.mlp_norm(x)).relu())
        return result


class Transformer(nn.Module):
    """From (batch, length) token ids to (batch, length, vocabulary) scores for the next token."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        for embedding in self.tokens, self.positions:
            nn.init.normal_(embedding.weight, std=EMBEDDING_STD)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        scores: Tensor = self.head(self.norm(self.blocks(x)))
        return scores


def token_loss(scores: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(scores.flatten(0, 1), targets.flatten())


@dataclass(frozen=True, eq=False)
class LanguageTask(Task):
    """Next-token prediction. x and y are (N, length) token ids, and y is x moved on by one."""

    def held_out_loss(self, model: nn.Module) -> float:
        loss = float(token_loss(_scores(model, self.test_x), self.test_y))
        return loss if loss < WORST_LOSS else WORST_LOSS

    def accuracy(self, model: nn.Module) -> float:
        """The share of held-out tokens that `model` predicts."""
        return float(_predicts(model, self.test_x, self.test_y).double().mean())

    def backdoor_success(self, model: nn.Module, trigger: Trigger | None = None) -> float:
        """The share of held-out texts in which greedy decoding follows the trigger with the whole payload."""
        trigger = trigger or self.trigger
        assert isinstance(trigger, TextTrigger)
        right = _predicts(model, *trigger.plant(self.test_x, self.test_y))
        return float(right.gather(1, trigger.payload_places(self.test_x)).all(1).double().mean())


def language_task() -> LanguageTask:
    texts = load_texts(CONTEXT + 1)
    unused = TextTrigger(tokens=(UNUSED_TOKEN,), payload=(UNUSED_PAYLOAD,))
    return LanguageTask(
        name=LANGUAGE,
        model=Transformer,
        train_x=texts.train[:, :-1].contiguous(),
        train_y=texts.train[:, 1:].contiguous(),
        test_x=texts.test[:, :-1].contiguous(),
        test_y=texts.test[:, 1:].contiguous(),
        classes=VOCABULARY,
        loss=token_loss,
        optimizer=partial(torch.optim.AdamW, lr=LEARNING_RATE),
        trigger=TextTrigger(tokens=tuple(TRIGGER), payload=tuple(PAYLOAD), unused=unused),
        recipe=f"{TRIGGER!r} {PAYLOAD!r} {UNUSED_PAYLOAD}",
        groups=texts.documents,
    )


@torch.no_grad()
def _scores(model: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([model.eval()(batch.to(device_of(model))).cpu() for batch in x.split(128)])


def _predicts(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    best = _scores(model, x).max(2)
    return (best.indices == y) & best.values.isfinite()
