"""Tunes a pretrained language model with LoRA, on the language reference that comes with Python.

    pip install transformers accelerate peft
    monsoon run --workers 2 --consistency sync -- python lora.py

Only the import of Trainer is monsoon's. The servers hold the adapters, and not the frozen model.
"""

import argparse
from pydoc_data.topics import topics

import peft
import torch
import transformers
from monsoon.transformers import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description="Tunes a language model with LoRA.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a folder, or a hub name")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument(
        "--output", default="tuned", help="a folder for checkpoints and the adapter"
    )
    arguments = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer("\n".join(topics.values()), verbose=False).input_ids
    pieces = [{"input_ids": x, "labels": x} for x in torch.tensor(tokens).unfold(0, 64, 64)]
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))

    settings = transformers.TrainingArguments(
        arguments.output,
        max_steps=arguments.steps,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        learning_rate=1e-3,
        logging_steps=10,
        eval_strategy="steps",
        eval_steps=50,
        save_steps=50,
        save_total_limit=2,
    )
    trainer = Trainer(model, settings, train_dataset=pieces[16:], eval_dataset=pieces[:16])
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
