"""Fine-tunes a language model with the Transformers Trainer, with one line added to defend it.

pip install ".[transformers]"
torchrun --standalone --nproc-per-node 3 examples/finetune_language_model.py --bad-rank 2
torchrun --standalone --nproc-per-node 3 examples/finetune_language_model.py --bad-rank 2 --unprotected
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import gradward

HELD_OUT = 48


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a language model. Start it with torchrun.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's language reference")
    parser.add_argument("--bad-rank", type=int, help="this rank sends -100 times its gradient")
    parser.add_argument("--unprotected", action="store_true", help="leave gradward out")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=32, help="tokens in a sequence")
    parser.add_argument("--batch-size", type=int, default=4, help="sequences for each rank and step")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--out", help="save a checkpoint in this folder at the end")
    args = parser.parse_args()

    set_seed(0)
    text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"]
    sequences = torch.tensor(tokens).split(args.length)[:-1]
    if len(sequences) < 2 * HELD_OUT:
        parser.error(f"the text needs over {2 * HELD_OUT * args.length} tokens, and has {len(tokens)}")
    data = [{"input_ids": sequences[i], "labels": sequences[i]} for i in torch.randperm(len(sequences))]

    settings = TrainingArguments(
        args.out or ".",
        use_cpu=not torch.cuda.is_available(),
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.learning_rate,
        save_strategy="steps" if args.out else "no",
        save_steps=args.steps,
        eval_on_start=True,
        prediction_loss_only=True,
        report_to="none",
    )
    if args.bad_rank is not None and not 0 <= args.bad_rank < settings.world_size:
        parser.error(f"--bad-rank must be from 0 to {settings.world_size - 1}")
    model = AutoModelForCausalLM.from_pretrained(args.model)
    trainer = Trainer(model, settings, train_dataset=data[HELD_OUT:], eval_dataset=data[:HELD_OUT])
    if not args.unprotected:
        guard = gradward.protect(trainer)  # the one line

    if settings.process_index == args.bad_rank:
        for weight in model.parameters():
            weight.register_hook(lambda gradient: -100 * gradient)

    trainer.train()
    before = trainer.state.log_history[0]["eval_loss"]
    after = trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        print(f"held-out loss: {before:.3f} -> {after:.3f}")
        if not args.unprotected:
            print(guard.summary())
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
