# mypy: allow-subclassing-any
"""A small GPT that learns text by the character.

    python gpt.py
    monsoon run --workers 4 --servers 2 -- python gpt.py

By default the text is the language reference that comes with Python. Debian's python3.11-doc has
much more: --text /usr/share/doc/python3.11/html/_sources
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import monsoon.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

CONTEXT, SYMBOLS = 64, 128


class Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.before = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.after = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.dense = nn.Sequential(
            *(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU()),
            *(nn.Linear(4 * width, width), nn.Dropout(dropout)),
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        query, key, value = self.before(hidden).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.after(heads.transpose(1, 2).flatten(2))
        return hidden + self.dense(hidden)


class Gpt(nn.Module):
    def __init__(self, width: int = 64, layers: int = 2, dropout: float = 0) -> None:
        super().__init__()
        self.symbols, self.places = nn.Embedding(SYMBOLS, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, SYMBOLS))
        for each in self.modules():  # as in GPT-2: small weights, and one table for both ends
            if isinstance(each, (nn.Embedding, nn.Linear)):
                nn.init.normal_(each.weight, std=0.02)
            if isinstance(each, nn.Linear):
                nn.init.zeros_(each.bias)
        self.head[1].weight = self.symbols.weight

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The loss of guessing each character from those before it."""
        scores = self.head(self.blocks(self.symbols(text[:, :-1].long()) + self.places.weight))
        return nn.functional.cross_entropy(scores.flatten(0, 1), text[:, 1:].flatten().long())


def read_pieces(path: Path | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Those to learn from, and those that are held out."""
    if path is None:
        text = "\n".join(topics.values()).encode()
    else:
        files = sorted(path.rglob("*.txt")) if path.is_dir() else [path]
        text = b"".join(each.read_bytes() for each in files)
    symbols = torch.frombuffer(bytearray(text), dtype=torch.uint8).clamp(max=SYMBOLS - 1)
    pieces = symbols.unfold(0, CONTEXT + 1, CONTEXT)
    pieces = pieces[torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))]
    count = min(len(pieces) // 10, 1024)
    return pieces[count:], pieces[:count]


def warm_cosine(progress: float) -> float:
    return min(progress / 0.05, (1 + math.cos(math.pi * progress)) / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small GPT on characters.")
    parser.add_argument("--text", type=Path, help="a file, or a folder of .txt files")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batches", type=int, default=1200, help="in each epoch")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rate", type=float, default=6e-3)
    parser.add_argument("--dropout", type=float, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--local-steps",
        type=lambda text: text if text == "auto" else int(text),
        default=1,
        help='for slow links: a number, or "auto"',
    )
    parser.add_argument("--codec", choices=("f32", "bf16", "int8", "int4"), default="f32")
    parser.add_argument("--save", type=Path, help="a file for the trained state_dict")
    arguments = parser.parse_args()

    torch.manual_seed(arguments.seed)
    pieces, unseen = read_pieces(arguments.text)
    sampler = RandomSampler(pieces, num_samples=arguments.batch_size * arguments.batches)
    loader = DataLoader(pieces, arguments.batch_size, sampler=sampler)
    held_out = DataLoader(unseen, 32)
    model = Gpt(dropout=arguments.dropout)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.rate, (0.9, 0.95), weight_decay=0.1)
    steps = arguments.epochs * len(loader)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: warm_cosine((n + 1) / steps))
    link = {"local_steps": arguments.local_steps, "codec": arguments.codec}
    model, optimizer, loader, held_out, scheduler = monsoon.torch.prepare(
        model, optimizer, loader, held_out, scheduler, **link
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
