# mypy: allow-subclassing-any
"""Predicts MovieLens ratings, from tables that only the servers hold.

    monsoon run --workers 2 --servers 2 -- python recommender.py train ml-100k --save saves
    python recommender.py serve ml-100k --cluster cluster.json --job 7 --user 196

The folder is any MovieLens data set, unpacked from grouplens.org/datasets/movielens, or in
RecBole's form. Run again with more --epochs, training goes on from the latest save, on any number
of workers and servers. `serve` reads a job of `monsoon submit`, whether it runs or has ended.
"""

import argparse
import csv
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import monsoon.torch
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

WIDTH, BATCH, PENALTY = 32, 256, 0.1
Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]
Movies = dict[int, tuple[str, list[str]]]  # each one's title and genres


def read_files(folder: Path) -> tuple[Any, Movies]:
    """The first is a row of user, movie and stars for each rating."""

    def ratings(name: str, delimiter: str, header: int = 0, step: int = 1) -> Any:
        columns = range(0, 3 * step, step)
        return np.loadtxt(folder / name, delimiter=delimiter, skiprows=header, usecols=columns)

    def lines(name: str, delimiter: str, encoding: str = "latin-1") -> list[list[str]]:
        return [x.split(delimiter) for x in (folder / name).read_text(encoding).split("\n") if x]

    if (folder / "u.data").exists():  # 100K, with a column for each genre
        return ratings("u.data", "\t"), {
            int(x[0]): (x[1], [str(genre) for genre, flag in enumerate(x[5:]) if flag == "1"])
            for x in lines("u.item", "|")
        }
    if (folder / "ratings.dat").exists():  # 1M and 10M
        movies = {int(x[0]): (x[1], x[2].split("|")) for x in lines("movies.dat", "::")}
        return ratings("ratings.dat", ":", step=2), movies
    if (folder / "ratings.csv").exists():  # the later ones
        with open(folder / "movies.csv", encoding="utf-8", newline="") as file:
            movies = {int(x[0]): (x[1], x[2].split("|")) for x in list(csv.reader(file))[1:]}
        return ratings("ratings.csv", ",", header=1), movies
    for path in folder.glob("*.inter"):  # RecBole's
        found = lines(f"{path.stem}.item", "\t", "utf-8")[1:]
        return ratings(path.name, "\t", header=1), {int(x[0]): (x[1], x[3].split()) for x in found}
    sys.exit(f"{folder} has no u.data, ratings.dat or ratings.csv: is it a MovieLens data set?")


@dataclass
class Ratings:
    users: torch.Tensor
    movies: torch.Tensor
    stars: torch.Tensor
    genres: torch.Tensor  # for each movie, numbered from 1 and padded with 0
    titles: dict[int, str]

    @classmethod
    def load(cls, folder: Path) -> "Ratings":
        rows, movies = read_files(folder)
        users, rated, stars = torch.from_numpy(rows).T
        names = sorted({genre for _, genres in movies.values() for genre in genres})
        most = max(len(genres) for _, genres in movies.values())
        numbers = np.zeros((max(*movies, int(rated.max())) + 1, most), np.int64)
        for movie, (_, genres) in movies.items():
            numbers[movie, : len(genres)] = [1 + names.index(each) for each in genres]
        titles = {movie: title for movie, (title, _) in movies.items()}
        return cls(users.long(), rated.long(), stars.float(), torch.from_numpy(numbers), titles)

    def split(self) -> tuple[Any, Any]:
        """The ratings to train on, and a tenth to hold out."""
        order = np.random.RandomState(0).permutation(len(self.stars))
        return order[len(order) // 10 :], order[: len(order) // 10]

    def batch(self, places: Any) -> Batch:
        chosen = torch.from_numpy(np.asarray(places))
        movies = self.movies[chosen]
        return self.users[chosen], movies, self.genres[movies], self.stars[chosen]


class Recommender(nn.Module):
    """A row is a bias and then a taste. A movie's is added to the mean of its genres'."""

    def __init__(self, data: Ratings) -> None:
        super().__init__()
        options: dict[str, Any] = {"embedding_dim": 1 + WIDTH, "rows_in_state_dict": False}
        genres = int(data.genres.max()) + 1
        self.tables = monsoon.torch.EmbeddingCollection(
            {
                "users": monsoon.torch.Embedding(int(data.users.max()) + 1, **options),
                "movies": monsoon.torch.Embedding(len(data.genres), **options),
                "genres": monsoon.torch.EmbeddingBag(genres, padding_idx=0, **options),
            }
        )
        for layer in self.tables.children():
            nn.init.normal_(layer.weight, std=0.02)
        self.mean = nn.Parameter(torch.tensor(3.5))

    def forward(
        self, users: torch.Tensor, movies: torch.Tensor, genres: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The stars, and the rows' squares for a penalty."""
        rows = self.tables({"users": users, "movies": movies, "genres": genres})
        user, movie = rows["users"], rows["movies"] + rows["genres"]
        stars = self.mean + user[:, 0] + movie[:, 0] + (user[:, 1:] * movie[:, 1:]).sum(1)
        return stars, (user.square() + rows["movies"].square()).sum(1)


def held_out_error(model: nn.Module, data: Ratings) -> float:
    batches = map(data.batch, torch.from_numpy(data.split()[1]).split(50_000))
    with torch.no_grad():
        errors = torch.cat([model(*inputs)[0].clamp(0.5, 5) - stars for *inputs, stars in batches])
    return float(errors.square().mean().sqrt())


def train(data: Ratings, epochs: int, saves: Path | None, is_plain: bool) -> None:
    torch.manual_seed(0)
    model: nn.Module = monsoon.torch.to_torch(Recommender(data)) if is_plain else Recommender(data)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    loader = DataLoader(data.split()[0], BATCH, shuffle=True, collate_fn=data.batch)
    if not is_plain:
        model, optimizer, loader = monsoon.torch.prepare(model, optimizer, loader)

    first = 0
    if saves and (found := sorted(saves.glob("epoch-*/state.pt"))):
        state = torch.load(found[-1])
        monsoon.torch.load_tables(model, found[-1].parent)
        for name, part in (("model", model), ("optimizer", optimizer), ("loader", loader)):
            part.load_state_dict(state[name])
        first = state["epochs"]

    for epoch in range(first + 1, epochs + 1):
        for *inputs, stars in loader:
            optimizer.zero_grad()
            guesses, squares = model(*inputs)
            ((guesses - stars).square() + PENALTY * squares).mean().backward()
            optimizer.step()
        if saves and monsoon.torch.is_main():
            folder = saves / f"epoch-{epoch:04}"
            monsoon.torch.save_tables(model, folder)
            parts = {"model": model, "optimizer": optimizer, "loader": loader}
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save({"epochs": epoch, **state}, folder / "partial.pt")
            (folder / "partial.pt").replace(folder / "state.pt")  # the save now counts

    if monsoon.torch.is_main():
        print(f"held-out RMSE {held_out_error(model, data):.4f}")


def serve(data: Ratings, cluster: Path, job: int, user: int) -> None:
    if not (seen := set(data.movies[data.users == user].tolist())):
        sys.exit(f"user {user} has rated no movie")
    with monsoon.Cluster(cluster).reader(job) as reader, torch.no_grad():
        model = monsoon.torch.serve(Recommender(data), reader)
        print(f"held-out RMSE {held_out_error(model, data):.4f}")
        movies = torch.tensor([each for each in data.titles if each not in seen])
        stars, _ = model(torch.full_like(movies, user), movies, data.genres[movies])
        for place in stars.argsort(descending=True)[:10]:
            print(f"{stars[place]:.2f}  {data.titles[int(movies[place])]}")


def main() -> None:
    parser = argparse.ArgumentParser(description="A recommender on MovieLens.")
    commands = parser.add_subparsers(dest="command", required=True)
    training = commands.add_parser("train", help="trains, or goes on from the latest save")
    serving = commands.add_parser("serve", help="recommends movies from a job's tables")
    for each in (training, serving):
        each.add_argument("data", type=Path, help="the folder of a MovieLens data set")
    training.add_argument("--epochs", type=int, default=10)
    either = training.add_mutually_exclusive_group()
    either.add_argument("--save", type=Path, help="a folder for a save after each epoch")
    either.add_argument("--plain", action="store_true", help="with torch.nn's layers, to compare")
    serving.add_argument("--cluster", type=Path, required=True, help="the cluster's file")
    serving.add_argument("--job", type=int, required=True)
    serving.add_argument("--user", type=int, default=1)
    arguments = parser.parse_args()

    data = Ratings.load(arguments.data)
    if arguments.command == "train":
        train(data, arguments.epochs, arguments.save, arguments.plain)
    else:
        serve(data, arguments.cluster, arguments.job, arguments.user)


if __name__ == "__main__":
    main()
