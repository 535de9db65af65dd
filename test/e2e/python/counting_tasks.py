"""Jobs in which each step adds exactly 1 to some weights. counting.py checks what they end with.

$COUNT has the options, in JSON. A task with its own data learns where it stands from the job only
when it starts, and then counts for itself, so a step that is lost later is never made up for."""

import json
import os
import signal
import threading
import time

import monsoon
import numpy as np
from checks import HERE, is_first_time, signal_that, wait_for

OPTIONS = json.loads(os.environ["COUNT"])
STEPS, SIZE, HAS_ROWS = OPTIONS["steps"], OPTIONS["size"], OPTIONS["rows"]
RANK, WORKERS, IS_SYNC = monsoon.rank(), monsoon.workers(), OPTIONS["sync"]
FIRST_ROW = 5000
fuse = None  # that will kill this task
step_began = time.monotonic()


def between_steps(step):
    """Holds, is slow, or dies, as the test asks."""
    global fuse, step_began
    step_seconds = time.monotonic() - step_began
    if fuse:
        fuse.join()
    if step in OPTIONS.get("holds", []):
        signal_that(f"at {step}")
        signal_that(f"{RANK} at {step}")
        wait_for(f"past {step}")
        signal_that(f"{RANK} past {step}")
    if step == OPTIONS.get("raises_at") and RANK == 0 and is_first_time("raised"):
        raise RuntimeError("a typo")
    if (HERE / "slowly").exists():
        time.sleep(0.02)
    if (order := HERE / f"die {RANK}").exists():
        order.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    if step < STEPS and (order := HERE / f"die within {RANK}").exists():
        part = float(order.read_text())
        order.unlink()
        fuse = threading.Timer(
            part * min(step_seconds, 0.01), os.kill, (os.getpid(), signal.SIGKILL)
        )
        fuse.start()
    step_began = time.monotonic()


def start_numpy(**plan):
    session = monsoon.Session()
    each = session.tensor("each", np.zeros(STEPS * WORKERS, np.float32))
    total = session.tensor("total", np.zeros(SIZE, np.float32))
    table = HAS_ROWS and session.table("rows", 2, initializer="constant", initial_scale=FIRST_ROW)
    session.start(**plan)

    def step(place):
        each.gradient[:] = 0
        each.gradient[place] = 1
        each.push()
        total.push(np.ones(SIZE, np.float32))
        if table:
            table.push(np.arange(16), np.ones((16, 2), np.float32))
        session.step(monsoon.Group(rate=-1))

    return session, each, step


def start_torch():
    import monsoon.torch
    import torch

    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.each = torch.nn.Parameter(torch.zeros(STEPS * WORKERS))
            self.total = torch.nn.Parameter(torch.zeros(SIZE))
            first = torch.full((16, 2), float(FIRST_ROW))
            if HAS_ROWS:
                self.rows = monsoon.torch.Embedding.from_pretrained(first, freeze=False)

        def forward(self, place):
            rows = self.rows(torch.arange(16)).sum() if HAS_ROWS else 0
            return -(self.each[place].sum() + self.total.sum() + rows)

    def step(optimizer, place):
        optimizer.zero_grad()
        model(place).backward()
        optimizer.step()

    model = Counter()
    return torch, model, step


def own_steps(each, iteration):
    """Yields the place of each step. In sync mode that is the round."""
    if IS_SYNC:
        while (step := iteration()) < STEPS:
            between_steps(step)
            yield step
            assert iteration() > step, "the job went back"
    else:
        for step in range(int(each[RANK * STEPS :][:STEPS].sum()), STEPS):
            between_steps(step)
            yield RANK * STEPS + step
    between_steps(STEPS)


def numpy_by_ticket():
    session, _, step = start_numpy(iterations=STEPS * (1 if IS_SYNC else WORKERS))
    for ticket in session.tickets():
        between_steps(ticket // WORKERS)
        step(ticket)
    between_steps(STEPS)


def numpy_own_data():
    session, each, step = start_numpy()
    for place in own_steps(each.weights, lambda: session.iteration):
        step(place)


def torch_by_ticket():
    torch, model, step = start_torch()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    loader = torch.utils.data.DataLoader(range(STEPS * WORKERS))
    model, optimizer, loader = monsoon.torch.prepare(model, optimizer, loader)
    for batch in loader:
        between_steps(int(batch) // WORKERS)
        step(optimizer, batch)
    between_steps(STEPS)


def torch_own_data():
    torch, model, step = start_torch()
    optimizer = monsoon.torch.SGD(model.parameters(), lr=1)
    for place in own_steps(model.each.detach(), lambda: optimizer.iteration):
        step(optimizer, place)
    monsoon.torch.barrier()
    if monsoon.torch.is_main():
        torch.save(model.state_dict(), HERE / "model.pt")


globals()[f"{OPTIONS['library']}_{'by_ticket' if OPTIONS['by_ticket'] else 'own_data'}"]()
