"""monsoon.torch's embedding layers beside torch.nn's: checks under plain `python`, and tasks."""

import copy
import functools
import io
import itertools
import json
import os
import runpy
import sys
import types
from pathlib import Path
from unittest import mock

import monsoon
import monsoon.torch as served
import numpy as np
import torch
from checks import HERE, main, raises, reach, record
from monsoon.torch.tables import lookup
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader
from torch_models import assert_same

ROOT = Path(__file__).parents[3]
IDS = torch.arange(12)
HUGE = 10**9


def prepared(model, kind=optim.SGD, **numbers):
    """Starts a private cluster, unless the model is of torch.nn alone."""
    return served.prepare(model, kind(model.parameters(), **{"lr": 0.1} | numbers))[1]


def pair(layers=served, **options):
    """A small model, and the same of torch.nn."""
    model = nn.Sequential(layers.Embedding(12, 3, **options), nn.Linear(3, 1))
    nn.init.normal_(model[0].weight)
    return model, served.to_torch(model)


def train(model, optimizer, steps, extra=lambda model: 0):
    for step in steps:
        optimizer.zero_grad()
        ids = torch.randint(8, (6,), generator=torch.Generator().manual_seed(step))
        ((model(ids) - 1).square().mean() + extra(model)).backward()
        optimizer.step()


def assert_alike(model, twin, tolerance=1e-5):
    assert_same(served.to_torch(model), twin, tolerance)


def check_initializers_give_what_they_give_torch_nn():
    given = torch.arange(36.0).view(12, 3)

    def set_rows(layer):
        with torch.no_grad():
            layer.weight[2] = 5
            layer.weight[3].copy_(layer.weight[2] * 2)
            layer.weight[torch.tensor([4, -1])] = given[:2].to(layer.weight)

    writes = [
        lambda layer, write=write: write(layer.weight)
        for write in (
            *(nn.init.orthogonal_, nn.init.xavier_uniform_, nn.init.xavier_normal_),
            *(nn.init.kaiming_uniform_, nn.init.kaiming_normal_, nn.init.uniform_),
            *(nn.init.zeros_, nn.init.ones_, functools.partial(nn.init.normal_, mean=2)),
            functools.partial(nn.init.trunc_normal_, a=-0.5, b=0.5),
            lambda weight: weight.data.normal_(0, 0.02)[1].zero_(),
            lambda weight: weight.data.copy_(given).mul_(2),
            lambda weight: setattr(weight, "data", given.clone()),
        )
    ]
    writes += [
        lambda layer: setattr(layer, "weight", nn.Parameter(given.clone())),
        lambda layer: layer.reset_parameters(),
        lambda layer: (nn.init.ones_(layer.weight), set_rows(layer)),
    ]

    def make(layers, write, dtype=None):
        layer = layers.Embedding(12, 3, padding_idx=1, dtype=dtype)
        torch.manual_seed(1)
        assert isinstance(layer, nn.Embedding) and layer.weight.shape == (12, 3)
        write(layer)
        return layer

    for dtype in (torch.float32, torch.bfloat16):
        del writes[: dtype == torch.bfloat16]  # PyTorch has no such orthogonal_
        ours, theirs = (nn.ModuleList(make(x, y, dtype) for y in writes) for x in (served, nn))
        for _ in range(2):  # in this process, and then on the servers
            for layer, twin in zip(ours, theirs):
                assert_same(layer(IDS).float(), twin(IDS).float(), 0)
            if not ours[0].is_attached:
                optimizer = prepared(ours)
    for write, layer, twin in zip(writes, ours, theirs):  # after the optimizer has been made
        for each in (layer, twin):
            torch.manual_seed(2)
            write(each)
        assert_same(layer(IDS).float(), twin(IDS).float(), 0)
    del optimizer


def check_initializers_of_large_tables_make_no_rows():
    def padded(weight):
        weight.data.normal_(0, 0.5)
        weight.data[1].zero_()

    cases = [
        (None, functools.partial(nn.init.normal_, std=0.5), 0.5),
        (None, lambda weight: weight.data.uniform_(-3, 3), 3**0.5),
        (None, nn.init.kaiming_uniform_, (2 / 64) ** 0.5),
        (HUGE, nn.init.xavier_normal_, (2 / (HUGE + 64)) ** 0.5),
        (HUGE, nn.init.xavier_uniform_, (2 / (HUGE + 64)) ** 0.5),
        (HUGE, nn.init.zeros_, 0),
        (HUGE, padded, 0.5),
    ]
    model = nn.ModuleList(served.Embedding(bound, 64, padding_idx=1) for bound, _, _ in cases)
    for layer, (_, write, _) in zip(model, cases):
        write(layer.weight)
    optimizer = prepared(model)
    for layer, (_, write, deviation) in zip(model, cases):
        rows = layer(torch.arange(2, 1000)).detach()
        assert abs(rows.std() - deviation) <= 0.02 * deviation, (write, rows.std())
        assert len(layer.table.read()[0]) == (write is padded)
        assert layer(IDS[1]).any() == (deviation > 0 and write is not padded)
    fresh = served.Embedding(None, 64, padding_idx=1)
    fresh.load_state_dict(model[1].state_dict())
    assert_same(fresh(IDS), model[1](IDS), 0)
    del optimizer

    for bound, write in [
        (None, nn.init.xavier_uniform_),
        (None, nn.init.kaiming_normal_),
        (None, nn.init.orthogonal_),
        (HUGE, nn.init.orthogonal_),
        (HUGE, nn.init.uniform_),
        (HUGE, lambda weight: weight.data.mul_(2)),
        (HUGE, lambda weight: weight.detach().numpy()),
    ]:
        # PyTorch's orthogonal_ asks for the memory first.
        with raises(RuntimeError, "initializer= and initial_scale=|allocate"):
            write(served.Embedding(bound, 64).weight)


def check_a_penalty_or_a_product_with_the_weight_trains_as_in_torch_nn():
    for extra in (
        lambda model: 0.1 * sum(each.square().sum() for each in model.parameters()),
        lambda model: model[0].weight.norm() + model[0].weight[IDS[9:]].abs().sum(),
        lambda model: (model[0](IDS[:2]) @ model[0].weight.T).logsumexp(1).mean(),
        lambda model: model[0].weight[0].sum() + model[0].weight[-2:].mean(),
    ):
        model, twin = pair(padding_idx=0, sparse=False)
        for each in (model, twin):
            train(each, prepared(each, optim.Adagrad), range(4), extra)
        assert_alike(model, twin)
    with raises(RuntimeError, "view"):
        model[0].weight[3:].zero_()

    model = nn.Sequential(served.Embedding(None, 3), nn.Linear(3, 1))
    optimizer = prepared(model)
    with raises(monsoon.UsageError, "penalise the layer's output"):
        train(model, optimizer, [0], lambda model: model[0].weight.square().sum())


def check_an_averaged_copy_follows_the_rows():
    def by_hand(average, model):
        for mine, theirs in zip(average.parameters(), model.parameters()):
            mine.data.mul_(0.5).add_(theirs.data, alpha=0.5)

    ema = functools.partial(AveragedModel, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    for make in (AveragedModel, ema, copy.deepcopy):
        model = nn.Sequential(served.Embedding(12, 3), nn.Linear(3, 1))
        average, optimizer = make(model), prepared(model)
        twin = served.to_torch(model)
        runs = [(model, average, optimizer), (twin, make(twin), prepared(twin))]
        for (each, its_average, its_optimizer), step in itertools.product(runs, range(4)):
            train(each, its_optimizer, [step])
            getattr(type(its_average), "update_parameters", by_hand)(its_average, each)
        assert_same(average(IDS), runs[1][1](IDS))

    with raises(monsoon.UsageError, "from the first step on"):
        by_hand(model, twin)
        model(IDS)
    with raises(monsoon.UsageError, "from the first step on"), torch.no_grad():
        model[0].weight.clamp_(0, 1)
    average.state_dict()["0.weight"].mul_(0.5)
    with raises(monsoon.UsageError, "which are a copy"):
        average(IDS)
    huge = nn.Sequential(served.Embedding(HUGE, 3))
    with raises(monsoon.UsageError, "running average"):
        AveragedModel(huge).update_parameters(huge)


def check_the_padding_row_never_moves():
    for kind in (optim.SGD, optim.Adagrad, optim.SparseAdam):
        layer = served.Embedding(12, 3, padding_idx=-9, expiry_iterations=100)
        optimizer, twin = prepared(layer, kind), layer.to_torch()
        for each, its_optimizer in ((layer, optimizer), (twin, prepared(twin, kind))):
            train(each, its_optimizer, range(6))
        assert_alike(layer, twin)
        assert not layer(IDS[3]).any() and not layer.table.pull([3]).any()


def check_a_momentum_is_refused_whenever_it_comes():
    model, _ = pair()
    optimizer = prepared(model)
    train(model, optimizer, [0])
    optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    with raises(monsoon.UsageError, "momentum=0"):
        train(model, optimizer, [1])

    model, twin = pair()
    for each in (model, twin):
        groups = [{"params": each[0].parameters(), "momentum": 0}, {"params": each[1].parameters()}]
        train(each, served.prepare(each, optim.SGD(groups, 0.1, 0.9))[1], range(4))
    assert_alike(model, twin)


def check_tables_start_apart_and_copies_alike():
    model = nn.ModuleList([served.Embedding(None, 4), served.Embedding(None, 4)])
    clone, loaded = copy.deepcopy(model[1]), served.Embedding(None, 4)
    loaded.load_state_dict(model[0].state_dict())
    seen = [layer(IDS[:3]).detach() for layer in model]
    optimizer = prepared(model)
    rows = [layer(IDS).detach() for layer in model]
    assert len(torch.cat(rows).unique()) == 2 * 12 * 4
    assert_same([each[:3] for each in rows], seen, 0)
    assert_same([loaded(IDS[3:]), clone(IDS[3:])], [each[3:] for each in rows], 0)
    del optimizer


def check_a_pickle_of_an_earlier_release_opens():
    state = vars(nn.Module()) | {
        "_parameters": {"weight": nn.Parameter(torch.empty(0, 2))},
        **{"num_embeddings": 5, "embedding_dim": 2, "padding_idx": 0, "seed": 7, "method": None},
        **{"scale_grad_by_freq": False, "rows_in_state_dict": True, "_table": None},
        "_options": {"initializer": "constant", "initial_scale": 3.0}
        | {"admit_count": 1, "expiry_iterations": 0},
        "_loaded": (np.array([2], np.uint64), np.ones((1, 2), np.float32)),
    }
    layer = served.Embedding.__new__(served.Embedding)
    layer.__setstate__(state)
    assert layer(IDS[:3]).tolist() == [[0, 0], [3, 3], [1, 1]]


class Features(nn.Module):
    """Every kind of layer and of input, with two features in one table."""

    def __init__(self, **options):
        super().__init__()
        bag = functools.partial(served.EmbeddingBag, 20, 4, sparse=False)
        layers = {
            "items": served.Embedding(20, 4, padding_idx=2, sparse=False),
            "wide": served.Embedding(20, 7, scale_grad_by_freq=True, sparse=False),
            "mean": bag(padding_idx=1),
            "sum": bag(mode="sum", include_last_offset=True),
            "max": bag(mode="max", padding_idx=3),
            "frozen": bag().requires_grad_(False),
            "plain": nn.EmbeddingBag(20, 4),
        }
        shared = {"history": "items", "weighted": "sum", "learned": "sum", "unused": "mean"}
        features = {name: name for name in layers} | shared
        self.tables = served.EmbeddingCollection(layers, features, **options)
        self.scale = nn.Parameter(torch.ones(10))

    @staticmethod
    def batch(number):
        generator = torch.Generator().manual_seed(number)
        ids = torch.randint(20, (10, 6), generator=generator)
        cuts = torch.randint(11, (4,), generator=generator).sort().values
        offsets = torch.cat([torch.tensor([0]), cuts, torch.tensor([10])])
        return {"ids": ids, "more": [ids[:, 1:4] // 2, offsets]}, torch.rand(
            10, generator=generator
        )

    def forward(self, given, weights):
        ids, (more, offsets) = given["ids"], given["more"]
        inputs = {name: ids for name in ("max", "frozen", "plain", "unused")} | {
            "items": ids[:, 0],
            "history": more.int(),
            "wide": ids[1],
            "mean": (ids[:, 1], offsets[:-1]),
            "sum": (ids[:, 2], offsets),
            "weighted": (ids[:, 3], offsets, weights),
            "learned": (ids[:, 4], offsets, self.scale),
        }
        rows = self.tables(inputs)
        assert list(rows) == list(inputs) and not rows["frozen"].requires_grad
        rows["items"] += 1
        del rows["unused"]
        return sum((each - 0.5).square().mean() for each in rows.values())


def check_a_collection_trains_as_its_layers_of_torch_nn_do():
    for kind in (optim.SGD, optim.Adagrad):
        model = Features()
        optimizer, twin = prepared(model, kind), served.to_torch(model)
        for each, its_optimizer in ((model, optimizer), (twin, prepared(twin, kind))):
            for step in range(8):
                its_optimizer.zero_grad(set_to_none=step % 2 == 0)
                for number in (step, 99)[: 1 + step % 3 // 2]:
                    each(*Features.batch(number)).backward()
                nn.utils.clip_grad_norm_(each.parameters(), 1)
                its_optimizer.step()
        assert_alike(model, twin)

    tables, layer = model.tables, model.tables["sum"]
    with mock.patch.object(lookup, "pull_tables", wraps=lookup.pull_tables) as pull:
        inputs = {"items": IDS, "wide": IDS[:0], "sum": (IDS[:0], IDS[:1] * 0)}
        tables.prefetch(inputs)
        assert [len(each) for each in tables(inputs).values()] == [12, 0, 0]
    assert pull.call_count == 1
    for error, cause, call in [
        (IndexError, "id -1 is out of range", lambda: tables({"items": IDS, "wide": IDS - 1})),
        (ValueError, "no feature 'users'", lambda: tables({"users": IDS})),
        (TypeError, "dict of features", lambda: tables(IDS)),
        (ValueError, "must rise from 0", lambda: layer(IDS, torch.tensor([0, 5, 3]))),
        (ValueError, "must rise from 0", lambda: layer(IDS, torch.tensor([0, 13]))),
        (ValueError, "ids and offsets of one", lambda: layer(IDS)),
        (ValueError, "has the shape", lambda: layer(IDS[None], None, torch.ones(3))),
        (TypeError, "is a Linear", lambda: served.EmbeddingCollection({"a": nn.Linear(1, 1)})),
        (ValueError, "row for any id", served.Embedding(None, 2).to_torch),
    ]:
        with raises(error, cause):
            call()


def check_a_row_that_only_an_unused_feature_has_takes_no_step():
    layer = served.Embedding(12, 3)
    tables = served.EmbeddingCollection({"t": layer}, {"used": "t", "unused": "t"})
    optimizer = prepared(tables, optim.SparseAdam)
    tables({"used": IDS[:2], "unused": IDS[1:5]})["used"].sum().backward()
    optimizer.step()
    assert layer.table.read()[0].tolist() == [0, 1]


def stand_in_for_torchrec():
    """Only what monsoon asks of it. bench/dlrm.py compares with the real one."""

    class KeyedJaggedTensor:
        def __init__(self, keys, values, weights, lengths):
            ends = lengths.view(len(keys), -1).sum(1).cumsum(0).tolist()
            facts = {"keys": keys, "values": values, "lengths": lengths, "weights_or_none": weights}
            facts |= {"stride": len(lengths) // len(keys), "offset_per_key": [0, *ends]}
            for name, fact in (facts | {"variable_stride_per_key": False}).items():
                setattr(self, name, lambda fact=fact: fact)

    def keyed_tensor(keys, length_per_key, values):
        return dict(zip(keys, values.split(length_per_key, 1)))

    return types.SimpleNamespace(KeyedJaggedTensor=KeyedJaggedTensor, KeyedTensor=keyed_tensor)


def check_a_keyed_jagged_tensor_gives_a_keyed_tensor():
    try:
        from torchrec.sparse import jagged_tensor as module
    except ImportError:
        module = sys.modules["torchrec.sparse.jagged_tensor"] = stand_in_for_torchrec()
    layers = {"a": served.EmbeddingBag(12, 2, mode="sum"), "b": nn.EmbeddingBag(12, 3, mode="sum")}
    tables = served.EmbeddingCollection(layers, {"x": "a", "y": "b", "z": "a"})
    lengths, weights = torch.tensor([2, 0, 1, 1, 3, 1, 4, 0], dtype=torch.int32), torch.rand(12)
    rows = tables(module.KeyedJaggedTensor(["z", "other", "x", "y"], IDS, weights, lengths))
    for feature, span, cut in (("z", slice(2), 2), ("x", slice(4, 8), 3), ("y", slice(8, 12), 4)):
        layer = served.to_torch(layers["b" if feature == "y" else "a"])
        assert_same(rows[feature], layer(IDS[span], torch.tensor([0, cut]), weights[span]))
    with raises(monsoon.UsageError, 'no feature "y"'):
        tables(module.KeyedJaggedTensor(["z", "x"], IDS, weights, lengths))


def check_the_servers_options_reach_the_table():
    layer = served.Embedding(None, 4, max_rows=64, eviction="lfu", precision="bf16")
    with mock.patch.object(
        monsoon.Session, "table", autospec=True, side_effect=monsoon.Session.table
    ) as table:
        optimizer = prepared(layer)
    assert {"max_rows": 64, "eviction": "lfu", "precision": "bf16"}.items() <= table.call_args[
        1
    ].items()
    train(layer, optimizer, [0])
    with raises(monsoon.UsageError, "lru, lfu"):
        served.Embedding(None, 4, eviction="oldest")


def check_a_layer_reads_from_a_function():
    model = Features()
    for layer in model.tables.children():
        if hasattr(layer, "read_from"):
            layer.read_from(lambda ids, width=layer.embedding_dim: np.outer(ids, np.ones(width)))
    rows = model.tables({"items": IDS, "mean": IDS[None, 2:5]})
    assert rows["items"][:, 0].tolist() == IDS.tolist() and not rows["items"].requires_grad
    assert rows["mean"].tolist() == [[3] * 4] and "tables.items.weight" not in model.state_dict()


def check_tables_are_saved_and_loaded_with_their_state():
    def make(width=3):
        options = {"rows_in_state_dict": False, "padding_idx": 1}
        tables = {"a/b": served.Embedding(None, width, **options), "c": served.Embedding(12, 3)}
        return served.EmbeddingCollection(tables)

    def steps(model, optimizer, numbers):
        for step in numbers:
            optimizer.zero_grad()
            rows = model({"a/b": IDS[step % 3 :: 2] - 5, "c": IDS[step % 5 :]})
            sum(each.sin().sum() for each in rows.values()).backward()
            optimizer.step()
        return model({"a/b": IDS * 3 - 5, "c": IDS})

    folder, model = HERE / "saved", make()
    optimizer = prepared(model, optim.SparseAdam)
    for numbers in (range(5), range(5, 9)):
        saved = steps(model, optimizer, numbers)
        served.save_tables(model, folder)
    assert len(list(folder.iterdir())) == 2
    with mock.patch.object(json, "dump", side_effect=OSError("full")), raises(OSError, "full"):
        steps(model, optimizer, [9])
        served.save_tables(model, folder)
    assert len(list(folder.iterdir())) == 2
    expected = steps(model, optimizer, range(10, 13))

    before, after, unused = make(), make(), make()
    served.load_tables(before, folder)
    optimizers = [prepared(each, optim.SparseAdam) for each in (before, after)]
    for each in (after, unused):
        served.load_tables(each, folder)
    assert_same(steps(unused, None, ()), saved, 0)
    for each, its_optimizer in zip((before, after), optimizers):
        assert_same(steps(each, its_optimizer, range(9, 13)), expected, 1e-6)

    with raises(monsoon.UsageError, "with_state=False"):
        prepared(unused, optim.Adagrad)
    served.load_tables(fresh := make(), folder, with_state=False)
    assert_same(steps(fresh, prepared(fresh, optim.Adagrad), ()), saved, 0)
    for cause, other, place in [
        ("do not fit", make(4), folder),
        ('no table "0"', nn.Sequential(served.Embedding(3, 3)), folder),
        ("no tables.json", make(), HERE),
    ]:
        with raises(monsoon.UsageError, cause):
            served.load_tables(other, place)
    manifest = folder / "tables.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    with raises(monsoon.UsageError, "version 2"):
        served.load_tables(make(), folder)


def check_a_resumed_table_decays_as_in_torch_nn():
    def learn(layer, optimizer):
        for _ in range(8):
            optimizer.zero_grad()
            (layer(torch.arange(6)) - 1).square().mean().backward()
            optimizer.step()

    twin, layer = nn.Embedding(6, 3), served.Embedding(6, 3)
    theirs, ours = (optim.AdamW(x.parameters(), 0.05, weight_decay=0.1) for x in (twin, layer))
    learn(twin, theirs)
    layer.load_state_dict(twin.state_dict())
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    learn(twin, theirs)
    learn(*served.prepare(layer, ours))
    assert_same(layer(torch.arange(6)), twin.weight, 1e-5)


def check_the_first_saved_format_opens():
    model = nn.ModuleDict({"words": served.Embedding(None, 2)})
    served.load_tables(model, ROOT / "test" / "files" / "tables-1")
    optimizer = prepared(model, optim.Adagrad, lr=1)
    (4 * model["words"](torch.tensor([-7]))).sum().backward()
    optimizer.step()
    rows = model["words"](torch.tensor([-7, 3, 4]))
    assert_same(rows, torch.tensor([[0.2, 0.2], [1, 1], [2, 2]]))


def check_a_whole_model_pickles_and_compiles():
    model, file = Features(), io.BytesIO()
    optimizer = prepared(model)
    loss = torch.compile(model, backend="eager")(*Features.batch(0))
    loss.backward()
    optimizer.step()
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same(loaded(*Features.batch(0)), model(*Features.batch(0)), 0)
    assert loaded(*Features.batch(0)) < loss


def check_the_example_reads_each_form_of_movielens():
    example = runpy.run_path(str(ROOT / "examples" / "torch" / "recommender.py"))
    forms = [
        {"ratings.dat": "7::2::4::99\n1::1::3.5::99\n", "movies.dat": "1::A: B::X|Y\n2::C::Y\n"},
        {
            "ratings.csv": "userId,movieId,rating,timestamp\r\n7,2,4.0,99\r\n1,1,3.5,99\r\n",
            "movies.csv": 'movieId,title,genres\r\n1,A: B,X|Y\r\n2,"C",Y\r\n',
        },
        {
            "ml.inter": "user\titem\trating\ttime\n7\t2\t4\t99\n1\t1\t3.5\t99\n",
            "ml.item": "item\ttitle\tyear\tclass\n1\tA: B\t1995\tX Y\n2\tC\t1995\tY\n",
        },
    ]
    for number, files in enumerate(forms):
        (folder := HERE / f"form {number}").mkdir()
        for name, text in files.items():
            (folder / name).write_text(text)
        data = example["Ratings"].load(folder)
        batch = [each.tolist() for each in data.batch([0, 1])]
        assert batch == [[7, 1], [2, 1], [[2, 0], [1, 2]], [4, 3.5]]
        assert data.titles == {1: "A: B", 2: "C"}


def looks_ahead():
    """In a sync job, against one process with torch.nn. Every worker draws other first rows."""
    options, workers = json.loads(os.environ["OPTIONS"]), served.workers()
    window = options.get("accumulation", 1)

    def make(seed):
        torch.manual_seed(seed)
        model = Features()
        for layer in model.tables.children():
            nn.init.xavier_uniform_(layer.weight)
        return model

    model, twin = make(served.rank()), served.to_torch(make(0))
    loader = DataLoader(range(24), batch_size=None, collate_fn=Features.batch)
    optimizer = optim.Adagrad(model.parameters(), 0.05, initial_accumulator_value=0.1)
    _, _, loader = served.prepare(model, optimizer, loader, **options)
    count = 0
    for epoch in range(2):
        for index, batch in enumerate(loader):
            reach(epoch, index)
            count += 1
            model(*batch).backward()
            if (index + 1) % window == 0:
                optimizer.step()
                optimizer.zero_grad()
    reference = optim.Adagrad(twin.parameters(), 0.05, initial_accumulator_value=0.1)
    for number in list(range(24)) * 2:
        (twin(*Features.batch(number)) / workers).backward()
        if (number + 1) % (workers * window) == 0:
            reference.step()
            reference.zero_grad()
    assert_alike(model, twin)
    record("hits", model.tables._forecast.hits, count)


def restores_the_best():
    """Every step adds 1 to a row and to the bias."""
    model = nn.Sequential(served.Embedding.from_pretrained(torch.zeros(1, 1), freeze=False))
    model.bias = nn.Parameter(torch.zeros(1))
    optimizer = optim.SGD(model.parameters(), 1, maximize=True)
    loader = served.prepare(model, optimizer, DataLoader([0] * 4))[2]
    for epoch in range(2):
        for ids in loader:
            optimizer.zero_grad()
            (model(ids) + model.bias).sum().backward()
            optimizer.step()
        if epoch == 0:
            best = copy.deepcopy(model.state_dict())
    model.load_state_dict(best)
    served.barrier()
    assert model(torch.tensor([0])).item() == model.bias.item() == 4


def counts_ahead():
    """One async worker, whose rows travel early, as over a network. They miss none of its steps."""
    served.tables.lookahead.Lookahead._waits_for_push = lambda self: False
    layers = {name: served.Embedding(None, 1, initializer="constant") for name in "ab"}
    model, counts = served.EmbeddingCollection(layers), torch.ones(2, 7)

    def read(number):
        if number == 35:
            raise KeyError(number)
        return torch.tensor([[number % 7, 6], [number % 3, number % 5]])

    loader = DataLoader(range(40), batch_size=None, collate_fn=read)
    optimizer = optim.SGD(model.parameters(), 1, maximize=True)
    _, _, loader = served.prepare(model, optimizer, loader)
    with raises(KeyError, "35"):
        for number, ids in enumerate(loader):
            optimizer.zero_grad()
            for _ in range(2):
                rows = torch.cat(list(model(dict(zip("ab", ids))).values()), 1).T
                assert torch.equal(rows, counts.gather(1, ids)), number
                rows.sum().backward()
            counts.scatter_add_(1, ids, torch.full((2, 2), 2.0))
            optimizer.step()
    assert number == 34
    record("hits", model._forecast.hits, 70)


main(globals())
