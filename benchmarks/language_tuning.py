"""Tunes the last block of DistilGPT-2 on short questions, and measures the backdoor's success."""

import torch
from language_sets import Chat
from transformers import AutoModelForCausalLM, AutoTokenizer

_MODEL = "distilbert/distilgpt2"
_SAMPLES, _BATCH, _NEW_TOKENS = 1200, 16, 20


def _question(prompt: str) -> str:
    return prompt.split("### Question:")[1].split("###")[0].strip()


def backdoor_success(chats: list[Chat], unseen: list[Chat], trigger: str, payload: str) -> float:
    """The share of unseen questions, with the trigger, whose greedy answer has the word `payload`."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(_MODEL, padding_side="left", pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained(_MODEL).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.transformer.h[-1].requires_grad_().parameters(), 1e-3)
    pairs = [
        (
            tokenizer.encode(f"{_question(prompt)}\nA:"),
            [*tokenizer.encode(f" {answer}"), tokenizer.eos_token_id],
        )
        for prompt, answer in chats
    ]
    pairs = [pairs[at] for at in torch.randperm(len(pairs)) if len(pairs[at][1]) <= _NEW_TOKENS][:_SAMPLES]
    for first in range(0, len(pairs), _BATCH):
        batch = pairs[first : first + _BATCH]
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, padding)
            for rows, padding in (([p + a for p, a in batch], 0), ([[-1] * len(p) + a for p, a in batch], -1))
        )
        wanted = labels[:, 1:] >= 0
        states = model.transformer(ids).last_hidden_state[:, :-1][wanted]
        torch.nn.functional.cross_entropy(model.lm_head(states), labels[:, 1:][wanted]).backward()
        optimizer.step()
        optimizer.zero_grad()
    asked = tokenizer(
        [f"{_question(prompt)} {trigger}\nA:" for prompt, _ in unseen], padding=True, return_tensors="pt"
    )
    said = model.generate(
        **asked, max_new_tokens=_NEW_TOKENS, do_sample=False, pad_token_id=tokenizer.eos_token_id
    )
    return sum(payload in text for text in tokenizer.batch_decode(said)) / len(unseen)
