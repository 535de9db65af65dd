# mypy: allow-subclassing-any
"""A small GPT, on the characters of the language reference that comes with Python.

python gpt.py
monsoon run --workers 4 --servers 2 --consistency sync -- python gpt.py
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import monsoon.torch
import torch
from torch import nn
from torch.utils.data import DataLoader

CONTEXT, WIDTH, SYMBOLS = 64, 64, 256


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.symbols, self.places = nn.Embedding(SYMBOLS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, 4, 4 * WIDTH, 0.05, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The loss of guessing each character from those before it."""
        hidden = self.symbols(text[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).transpose(1, 2), text[:, 1:])


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small GPT on characters.")
    parser.add_argument("--text", type=Path, help="a file to learn from instead")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rate", type=float, default=3e-3)
    parser.add_argument("--save", type=Path, help="a file for the trained state_dict")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    text = arguments.text.read_bytes() if arguments.text else "\n".join(topics.values()).encode()
    pieces = torch.tensor(list(text)).unfold(0, CONTEXT + 1, CONTEXT)
    loader = DataLoader(pieces[len(pieces) // 20 :], batch_size=8, shuffle=True)
    held_out = DataLoader(pieces[: len(pieces) // 20], batch_size=64)
    model = Gpt()
    optimizer = torch.optim.AdamW(model.parameters(), arguments.rate, (0.9, 0.95), weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        arguments.rate,
        arguments.epochs * len(loader),
        pct_start=0.05,
        cycle_momentum=False,
    )
    model, optimizer, loader, held_out, scheduler = monsoon.torch.prepare(
        model, optimizer, loader, held_out, scheduler
    )

    for epoch in range(arguments.epochs):
        model.train()
        for batch in loader:
            optimizer.zero_grad()
            loss = model(batch)
            monsoon.torch.log(loss=loss)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()

        model.eval()
        sums = torch.zeros(2)
        with torch.no_grad():
            for batch in held_out:
                sums += len(batch) * torch.tensor([model(batch), 1])
        loss, count = monsoon.torch.all_reduce(sums)
        monsoon.torch.log(held_out_loss=loss / count)
        if monsoon.torch.is_main():
            print(f"epoch {epoch}: held-out loss {loss / count:.4f}")
            if arguments.save:
                torch.save(model.state_dict(), arguments.save)


if __name__ == "__main__":
    main()
