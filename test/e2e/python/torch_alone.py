"""monsoon.torch under plain `python`, beside torch.optim."""

import copy
import functools
import gc
import inspect
import io
import itertools
import os
import warnings
from unittest import mock

import monsoon
import monsoon.torch as served
import numpy as np
import torch
from checks import HERE, main, raises
from fake_cuda import Gpu
from monsoon.torch import _prepare
from monsoon.torch._worker import Options
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch_models import Awkward, Recommender, assert_same, batch, loss_of, train

VARIANTS = [
    ("SGD", {"lr": 0.05}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}),
    ("SGD", {"lr": torch.tensor(0.01), "momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {"lr": 0.01, "amsgrad": True, "weight_decay": 0.01, "betas": (0.8, 0.9)}),
    ("AdamW", {"lr": 0.01, "fused": False}),
    ("Adagrad", {"lr": 0.05, "lr_decay": 0.01, "initial_accumulator_value": 0.1}),
    ("RMSprop", {"lr": 0.002, "centered": True, "momentum": 0.5, "weight_decay": 0.01}),
]


def pair(name="SGD", make=Awkward, ours=(), **options):
    """A model and optimizer of ours, and the same of PyTorch's."""
    model, twin = make(), make()
    optimizer = getattr(served, name)(model.parameters(), **options, **dict(ours))
    return (model, optimizer), (twin, getattr(torch.optim, name)(twin.parameters(), **options))


def reloaded(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=isinstance(thing, dict))


def check_each_optimizer_and_its_state_dict_both_ways():
    for name, options in VARIANTS:
        (model, optimizer), (twin, reference) = pair(name, **options)
        assert isinstance(optimizer, type(reference))
        assert_same(optimizer.state_dict()["state"], reference.state_dict()["state"])
        train(model, optimizer, range(10))
        train(twin, reference, range(10))
        assert_same(model, twin)
        ours, theirs = reloaded(optimizer.state_dict()), reloaded(reference.state_dict())
        assert_same(ours["state"], theirs["state"])
        assert ours["param_groups"] == theirs["param_groups"]

        resumed = pair(name, **options)
        for (fresh, its_optimizer), state in zip(resumed, (theirs, ours)):
            its_optimizer.load_state_dict(state)
            fresh.load_state_dict(twin.state_dict())
            train(fresh, its_optimizer, range(10, 20))
        train(twin, reference, range(10, 20))
        assert_same(resumed[0][0], twin)
        assert_same(resumed[1][0], twin)


def check_any_two_optimizers_in_one_job():
    variants = [*VARIANTS[1::2], VARIANTS[4], VARIANTS[6]]
    for mix in itertools.permutations(variants, 2):
        ours, theirs = ([nn.Parameter(torch.linspace(1, 2, 5)) for _ in mix] for _ in range(2))
        optimizers = [
            getattr(torch.optim, name)([each], **options)
            for each, (name, options) in zip(ours + theirs, mix * 2)
        ]
        worker = _prepare.start([nn.ParameterList(ours)], optimizers[:2], Options(False))
        for _ in range(4):
            for each, optimizer in zip(ours + theirs, optimizers):
                optimizer.zero_grad()
                each.square().sum().backward()
                optimizer.step()
        torch.testing.assert_close(ours, theirs)
        for optimizer, reference in zip(optimizers, optimizers[2:]):
            assert_same(optimizer.state_dict()["state"], reference.state_dict()["state"])
        worker.close()


def check_positional_arguments_are_the_namesakes():
    for name in ("SGD", "Adam", "AdamW", "Adagrad", "RMSprop"):
        ours, theirs = (
            [
                (each.name, each.default)
                for each in inspect.signature(getattr(package, name)).parameters.values()
                if each.kind == each.POSITIONAL_OR_KEYWORD
            ]
            for package in (served, torch.optim)
        )
        assert ours == theirs


def check_an_ordinary_loop_with_every_habit():
    def run(package):
        model = Awkward()
        optimizer = package.SGD(model.first.parameters(), lr=0.05, momentum=0.9)
        nn.init.constant_(model.first.bias.data, 0.1)
        optimizer.add_param_group({"params": [model.transposed, model.frozen.weight], "lr": 0.02})
        scaler, saved = torch.amp.GradScaler("cpu", init_scale=8), None
        for step in range(16):
            model.frozen.requires_grad_(step > 4)
            if step == 3:
                optimizer.add_param_group({"params": model.convolution.parameters()})
            if step == 6:
                saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            if step == 10:
                model.load_state_dict(saved[0])
                optimizer.load_state_dict(saved[1])
            model.zero_grad()
            for part in (slice(8), slice(8, 16)):
                scaler.scale(loss_of(model, step, part) * (np.inf if step == 8 else 1)).backward()
            if step % 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            with torch.no_grad():
                model.first.weight.clamp_(-0.2, 0.2)

        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, 0)
            loss.backward()
            return loss

        return [optimizer.step(closure).detach(), model.state_dict()]

    assert_same(run(served), run(torch.optim))


def check_a_one_channel_filter_stays_channels_last():
    layer = nn.Conv2d(1, 4, 3).to(memory_format=torch.channels_last)
    strides = layer.weight.stride()
    optimizer = monsoon.torch.SGD(layer.parameters())
    assert layer.weight.stride() == strides
    assert layer(torch.randn(2, 1, 5, 5)).is_contiguous(memory_format=torch.channels_last)
    optimizer.close()
    assert layer.weight.stride() == strides


def check_copies_are_ordinary_and_outlive_the_optimizer():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(500, 500), nn.BatchNorm1d(500))

    both = (model, optimizer), (twin, _) = pair(make=make, lr=0.1, momentum=0.9)
    inputs = torch.randn(8, 500)
    for each, its_optimizer in both * 2:
        each(inputs)[0].sum().backward()
        its_optimizer.step()
    assert model[0].bias.untyped_storage().nbytes() == 2000
    views, copies = model.state_dict(), [copy.deepcopy(model), reloaded(model)]
    assert type(copy.deepcopy(optimizer)) is torch.optim.SGD
    optimizer.close()
    assert len(optimizer.state_dict()["state"]) == 4
    with raises(monsoon.UsageError, "closed"):
        optimizer.step()
    del optimizer, both
    gc.collect()
    for each in (model, views, *copies):
        assert_same(each, twin, 1e-4)
    assert model[1].num_batches_tracked.dtype == torch.int64
    global kept_until_exit
    kept_until_exit = views, pair()


def check_weights_clamped_through_data_at_every_step():
    for options in ({}, {"overlap": True}, {"local_steps": 2}):
        both = pair(ours=options, lr=0.1, momentum=0.9)
        for model, optimizer in both:
            for step in range(10):
                train(model, optimizer, [step])
                model.first.weight.data.clamp_(-0.1, 0.1)
        assert_same(both[0][0], both[1][0])


def check_rows_seen_before_the_optimizer_stay():
    model, ids = nn.Sequential(served.Embedding(None, 4), nn.Linear(4, 1)), torch.tensor([-1, 3, 9])
    before = model(ids)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        before.sum().backward()
    assert "needs a monsoon.torch optimizer" in str(caught[0].message)
    served.SGD(model.parameters())
    assert torch.equal(model(ids), before)


def check_a_table_pickles_without_a_warning():
    table, ids = served.Embedding(9, 4), torch.tensor([1, 2, 2, 5])
    optimizer = served.SGD(table.parameters(), lr=1)
    table(ids).sum().backward()
    optimizer.step()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(reloaded(table)(ids), table(ids))


def check_two_optimizers_and_then_a_third():
    def run(package):
        model = Awkward()
        optimizers = package.Adam(model.first.parameters()), package.SGD([model.transposed], 0.1)
        for step in range(6):
            for optimizer in optimizers:
                train(model, optimizer, [step])
        train(model, package.SGD(model.parameters(), 0.1), range(3))
        train(model, optimizers[0], range(3))
        return model

    assert_same(run(served), run(torch.optim))


def check_a_new_layer_is_added():
    def run(package):
        model = Awkward()
        optimizer = package.Adam(model.parameters(), lr=0.01)
        train(model, optimizer, range(3))
        model.first = nn.Linear(16, 16)
        optimizer.add_param_group({"params": model.first.parameters(), "lr": 0.02})
        train(model, optimizer, range(3))
        return model

    assert_same(run(served), run(torch.optim))


def check_other_types_and_sparse_gradients():
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.LSTM(4, 4))
        model.register_buffer("large", torch.tensor([2**40 + 1]))
        return model

    both = pair("Adagrad", make, lr=0.1)
    for model, optimizer in both * 3:
        optimizer.zero_grad()
        model(torch.tensor([1, 1, 4]))[0].sum().backward()
        optimizer.step()
    assert_same(both[0][0], both[1][0])

    # The servers' float32 keeps steps that are too small for bfloat16.
    small = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    optimizer = served.SGD([small], lr=2**-10)
    for _ in range(16):
        small.grad = torch.ones_like(small)
        optimizer.step()
    assert small.tolist() == [1 - 2**-6] * 2


def check_the_path_for_cuda_tensors():
    for option in ({}, {"overlap": True}, {"local_steps": 5}):
        with Gpu() as gpu:
            both = pair("Adam", ours=option, lr=0.01)
            for model, optimizer in both:
                model.load_state_dict(Awkward(seed=5).state_dict())
                train(model, optimizer, range(5))
        assert gpu.counts["to the device"] and gpu.counts["to the host"]
        assert_same(both[0][0], both[1][0])


def check_the_default_type_and_device_change_nothing():
    for dtype, device in ((torch.bfloat16, "cpu"), (torch.float32, "meta")):
        model = nn.ModuleList([nn.Linear(1, 1, bias=False), served.Embedding(3, 1)])
        nn.init.constant_(model[0].weight, 1.001)
        rows = {"weight": torch.ones(3, 1)}
        torch.set_default_dtype(dtype)
        try:
            with torch.device(device), Gpu():
                model[1].load_state_dict(rows)
                optimizer = served.Adagrad(model.parameters(), 1e-4, initial_accumulator_value=0.1)
                for _ in range(301):
                    model[0].weight.grad = torch.ones_like(model[0].weight)
                    optimizer.step()
                state = optimizer.state_dict()["state"][0]
                dense = optimizer.state_dict()
                dense["state"][1] = {"step": state["step"], "sum": dense["state"][1]["sum"]}
                optimizer.load_state_dict(dense)
                optimizer.step()
                saved = model.state_dict()
        finally:
            torch.set_default_dtype(torch.float32)
        moved = sum(1e-4 / (0.1 + step) ** 0.5 for step in range(1, 303))
        assert abs(saved["0.weight"].item() - (1.001 - moved)) < 1e-5
        assert state["step"].item() == 301 and saved["1.seed"].is_cpu


def check_overlap_and_local_steps():
    for option in ({"overlap": True}, {"local_steps": 3}):
        both = pair("Adam", ours=option, lr=0.01)
        for model, optimizer in both:
            train(model, optimizer, range(7))
        both[0][1].close()
        assert_same(both[0][0], both[1][0])

    both = (model, optimizer), (twin, _) = pair(ours={"overlap": True}, lr=0.1)
    with optimizer.no_sync():
        loss_of(model, 0).backward()
    loss_of(twin, 0).backward()
    for each, its_optimizer in both:
        loss_of(each, 1).backward()
        its_optimizer.step()
    assert_same(model, twin)
    loss_of(model, 0).backward()
    with raises(monsoon.UsageError, "no_sync"):
        loss_of(model, 0).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    with raises(monsoon.UsageError, "clipping needs overlap=False"):
        optimizer.step()


def check_mistakes_are_named():
    model = nn.Linear(2, 2).double()
    with raises(TypeError, '"weight" is torch.float64'):
        served.SGD(model.parameters())
    with raises(ValueError, "no shape yet"):
        served.SGD(nn.LazyLinear(2).parameters())
    with raises(ValueError, "Invalid learning rate"):
        served.Adam(nn.Linear(2, 2).parameters(), lr=-1)
    (model, optimizer), (twin, reference) = pair("Adam")
    train(twin, reference, [0])
    state = reference.state_dict()
    state["state"][0]["exp_avg"] = torch.zeros(7)
    with raises(ValueError, r'exp_avg of shape \(7,\) for "transposed"'):
        optimizer.load_state_dict(state)
    train(model, optimizer, [0])
    assert_same(model, twin)
    model.scalar.data = torch.zeros(2)
    with raises(ValueError, r'"scalar" has changed its shape from \(\) to \(2,\)'):
        optimizer.step()

    table = served.Embedding(10, 2)
    optimizer = served.SGD(table.parameters())
    with raises(IndexError, "id 10 is out of range"):
        table(torch.tensor([1, 10]))
    with raises(TypeError, "not torch.float32"):
        table(torch.tensor([1.0]))


def check_tables_match_sparse_modules():
    for name in ("SGD", "Adagrad", "Adam"):
        model = Recommender(served)
        ours = [getattr(served, name)(model.parameters(), lr=0.02)]
        twin = model.ordinary()
        sparse = torch.optim.SparseAdam if name == "Adam" else getattr(torch.optim, name)
        theirs = [
            sparse([twin.users.weight, twin.items.weight], lr=0.02),
            getattr(torch.optim, name)(twin.head.parameters(), lr=0.02),
        ]
        for each, optimizers in ((model, ours), (twin, theirs)):
            schedulers = [lr_scheduler.StepLR(one, 4, 0.5) for one in optimizers]
            for step in range(12):
                each.zero_grad(set_to_none=step % 2 == 0)
                each.loss(step).backward()
                if each is model:
                    model.users.prefetch(model.inputs(step + 1)[0])
                    model.items.prefetch(model.inputs(step + 1)[1])
                each.loss(step + 99).backward()
                for one in (*optimizers, *schedulers):
                    one.step()
        assert_same(model.values(), twin.values())


def check_a_second_optimizer_takes_the_tables():
    model = Recommender(served)
    ours = [served.Adam(model.head.parameters()), served.Adagrad(model.users.parameters())]
    twin = model.ordinary()
    theirs = [torch.optim.Adam(twin.head.parameters()), torch.optim.Adagrad([twin.users.weight])]
    for each, optimizers in ((model, ours), (twin, theirs)):
        for step in range(4):
            each.zero_grad()
            each.loss(step).backward()
            for optimizer in optimizers:
                optimizer.step()
    assert_same(model.values(), twin.values())


def check_a_table_is_clipped_scaled_and_copied():
    model = Recommender(served)
    with torch.no_grad():
        model.loss(0)
    optimizer = served.SGD(model.parameters(), lr=0.1)
    twin = model.ordinary()
    twin.users.sparse = twin.items.sparse = False
    for each, one in ((model, optimizer), (twin, torch.optim.SGD(twin.parameters(), lr=0.1))):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(4):
            one.zero_grad()
            scaler.scale(each.loss(step)).backward()
            scaler.unscale_(one)
            nn.utils.clip_grad_norm_(each.parameters(), 0.3)
            scaler.step(one)
            scaler.update()
    assert_same(model.values(), twin.values())

    model.items.export(HERE / "items")
    ids, values = (torch.tensor(np.load(HERE / f"items.{x}.npy")) for x in ("ids", "values"))
    assert_same(values, twin.items.weight.detach()[ids.long()])
    copies = [copy.deepcopy(model), reloaded(model), Recommender(served), Recommender(served)]
    copies[2].load_state_dict(saved := reloaded(model.state_dict()))
    resumed = served.SGD(copies[3].parameters())
    copies[3].load_state_dict(twin.state_dict())
    model.loss(5).backward()
    optimizer.step()
    model.load_state_dict(saved)
    for each in (*copies, model):
        assert_same(each.eval().values(), twin.values())
    resumed.close()

    anything = served.EmbeddingBag(None, 2, initializer="constant", method="row_adagrad")
    optimizer = served.Adam(anything.parameters(), lr=0.5)
    ids, offsets = torch.tensor([-(2**63), 2**63 - 1]), torch.tensor([0, 0, 1])
    anything(ids, offsets).sum().backward()
    anything(ids[:0], offsets[:1]).sum().backward()
    optimizer.step()
    assert_same(anything(ids, offsets).detach(), torch.tensor([[0, 0], [0.5, 0.5], [0.5, 0.5]]))


def check_the_script_keeps_its_tensors():
    def run(package):
        model, queue = Awkward(), torch.multiprocessing.SimpleQueue()
        addresses = [each.data_ptr() for each in model.parameters()]
        optimizer, slow = package.SGD(model.parameters(), 0.1), model.first.weight.detach().clone()
        for step in range(20):
            train(model, optimizer, [step])
            if step == 2:
                assert addresses == [each.data_ptr() for each in model.parameters()]
                queue.put(model.state_dict())
                queue.get()
            if step == 6:
                model.share_memory()
            if step % 9 == 8:  # as Lookahead does
                model.first.weight.data.copy_(slow.lerp_(model.first.weight.data, 0.5))
        return model

    model = run(served)
    assert_same(model, run(torch.optim))
    file = io.BytesIO()
    torch.save(model, file)
    assert b"monsoon" not in file.getvalue() and b"Hook" not in file.getvalue()


def check_what_the_servers_cannot_do_is_refused():
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 4))
    model[1].weight = nn.Parameter(model[0].weight.t())
    with raises(monsoon.UsageError, "share memory"):
        served.SGD(model.parameters())
    whole = torch.zeros(4, 4)
    served.SGD([nn.Parameter(whole[:, :2]), nn.Parameter(whole[:, 2:])])

    block, inputs = nn.Linear(2, 2), torch.ones(1, 2, requires_grad=True)
    optimizer = served.SGD(block.parameters(), overlap=True)
    twice = checkpoint(block, checkpoint(block, inputs, use_reentrant=True), use_reentrant=True)
    with raises(monsoon.UsageError, "use_reentrant=False"):
        twice.sum().backward()

    model = nn.Sequential(served.Embedding(9, 4), nn.Linear(4, 9))
    model[0].weight = model[1].weight
    with raises(monsoon.UsageError, "tied to a table"):
        served.SGD(model.parameters())
    model = nn.Sequential(served.Embedding(9, 4), nn.Linear(4, 9))
    model[1].weight = model[0].weight
    with raises(monsoon.UsageError, "tied to a table"):
        served.SGD(model.parameters())
    layer = served.Embedding(5, 4).double().float()
    optimizer = served.SGD(layer.parameters(), momentum=0.9)
    with raises(monsoon.UsageError, "no momentum"):
        optimizer.step()

    for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):
        with mock.patch.dict(os.environ, {name: "4"}), raises(monsoon.UsageError, "monsoon run"):
            served.prepare(nn.Linear(1, 1))
    with raises(monsoon.UsageError, "torch.optim.SGD in place of"):
        served.prepare(optimizer)
    with raises(TypeError, "not list"):
        served.prepare([1])


def check_a_given_padding_row_is_kept():
    rows, ids = torch.tensor([[1.0, 2], [3, 4]]), torch.tensor([0, 1])
    assert_same(served.Embedding.from_pretrained(rows, padding_idx=0)(ids), rows, 0)


def check_a_table_resumes_from_state_dicts():
    def steps(layer, optimizer, count):
        for step in range(count):
            optimizer.zero_grad()
            (layer(torch.arange(5)) * (step + 1)).sum().backward()
            optimizer.step()
        return layer(torch.arange(5)).detach()

    for make in (functools.partial(torch.optim.Adagrad, lr_decay=0.1), torch.optim.SparseAdam):
        layer, fresh = served.Embedding(10, 2), served.Embedding(10, 2)
        _, optimizer = served.prepare(layer, make(layer.parameters(), lr=0.1))
        steps(layer, optimizer, 30)
        saved = reloaded({"rows": layer.state_dict(), "state": optimizer.state_dict()})
        fresh.load_state_dict(saved["rows"])
        resumed = make(fresh.parameters(), lr=0.1)
        resumed.load_state_dict(saved["state"])
        served.prepare(fresh, resumed)
        assert_same(steps(fresh, resumed, 3), steps(layer, optimizer, 3))


def check_prepare_changes_nothing_outside_a_job():
    def run(prepare):
        model = Awkward()
        optimizer = torch.optim.Adadelta(model.parameters())
        loader = DataLoader(range(23), 4, shuffle=True)
        model, optimizer, loader = prepare(model, optimizer, loader)
        seen = [next(iter(loader))] + [ids + torch.rand(1) for _ in range(2) for ids in loader]
        return seen, len(loader), loader.batch_size, served.all_reduce(3), served.is_main()

    assert_same(run(served.prepare), run(lambda *things: things), 0)

    loader, seen = served.prepare(DataLoader(range(23), 4, shuffle=True)), []
    for _ in range(2):
        for ids in loader:
            seen.append(ids)
            if len(seen) == 8:
                state = reloaded(loader.state_dict())
    resumed = served.prepare(DataLoader(range(23), 4, shuffle=True))
    resumed.load_state_dict(state)
    assert_same(list(resumed), seen[8:], 0)


def check_the_sampler_gives_each_batch_once():
    for options in ({}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}):
        sampler = served.TicketSampler(23, 4, epochs=2)
        loader = DataLoader(range(23), batch_sampler=sampler, **options)
        first = next(iter(loader))
        counts = torch.zeros(23, requires_grad=True)
        optimizer = served.SGD([counts], lr=1, maximize=True)
        assert next(iter(loader)).equal(first)
        orders = []
        for epoch in range(2):
            orders.append([])
            for place, indexes in enumerate(loader):
                orders[-1] += indexes.tolist()
                counts[indexes].sum().backward()
                if epoch == 0 or place % 3 == 2:
                    optimizer.step()
                    optimizer.zero_grad()
            assert sorted(orders[-1]) == list(range(23))
        assert orders[0] != orders[1] and len(loader) == 6
        assert counts.tolist() == [2] * 23
        with raises(monsoon.UsageError, "2 epochs are over"):
            list(loader)
    with raises(monsoon.UsageError, "before the optimizer"):
        list(served.TicketSampler(batch(0)[1], 4, 1))


main(globals())
