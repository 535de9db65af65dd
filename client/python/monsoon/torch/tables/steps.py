"""A table as an optimizer has it: its declaration, its numbers, its pushes and its state."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...arrays import Table
from ...errors import UsageError
from ...session import Group, Session, TableMethod
from .. import _job
from .._values import as_array
from .lookup import renew_prefetches
from .rows import Given, Resumed, TableRows

if TYPE_CHECKING:
    from ..embedding import TableModule


def declare(
    layer: TableModule,
    session: Session,
    name: str,
    group: int,
    method: TableMethod,
    initial_state: float,
) -> Table:
    rows = layer._rows
    if rows.fetch:
        raise UsageError(f'"{name}" reads its rows from outside their job, so it cannot be trained')
    seed = zlib.crc32(name.encode()) if rows.seed is None else rows.seed
    method = layer.method or method
    table = rows.declare(session, name, seed, method, group=group, initial_state=initial_state)
    rows.take_seed(seed)
    return table


def attach(layer: TableModule, session: Session, table: Table) -> None:
    layer._rows.attach(session, table)


def _token() -> str:
    return _job.worker.token if _job.worker else ""


def _earlier_steps(rows: TableRows) -> int:
    """A replacement may load a state that its own job saved, whose steps the servers count."""
    resumed = rows.resumed
    return resumed.before_job if resumed.job and resumed.job == _token() else resumed.steps


def progress(rows: TableRows) -> Resumed:
    """For saving with the rows' state."""
    if not (rows.session and rows.is_attached):
        return rows.resumed
    earlier = _earlier_steps(rows)
    return Resumed(earlier + rows.session.iteration, _token(), earlier)


def _correction(numbers: Group, steps: int) -> float:
    """Adam's, for the bias of its moments."""
    return math.sqrt(1 - numbers.square_decay**steps) / (1 - numbers.momentum**steps)


def numbers(layer: TableModule, group: Mapping[str, Any], dense: Group) -> Group:
    """The table's method takes from the group what it understands."""
    rows = layer._rows
    if group.get("momentum") and "nesterov" in group and layer.method is None:
        raise UsageError(
            f"{rows} has no momentum, which would move every row at every step. Put its weight in "
            'a group with momentum=0, or give the layer a method, such as method="sgd" or "adagrad"'
        )
    # The servers count a table's steps from the job's start, and not from a loaded state's.
    earlier = _earlier_steps(rows)
    if rows.method == "adam" and "betas" in group:
        if not (earlier and rows.session):
            return dense
        steps = rows.session.iteration + 1
        factor = _correction(dense, steps + earlier) / _correction(dense, steps)
        decay = dense.l2_decay / factor if dense.decouples_decay else dense.l2_decay
        return dataclasses.replace(dense, rate=dense.rate * factor, l2_decay=decay)
    if rows.method == "adam" and "alpha" in group:  # RMSprop is Adam with no first moment
        return dataclasses.replace(dense, is_centered=False)
    common: dict[str, Any] = {"l2_decay": dense.l2_decay, "maximizes": dense.maximizes}
    if rows.method == "ftrl":
        l1_decay, beta = group.get("l1_decay", 0), group.get("beta", 1)
        return Group(dense.rate, l1_decay=l1_decay, epsilon=beta, **common)
    if rows.method in ("adagrad", "row_adagrad"):
        slowing = 1 + earlier * dense.rate_decay
        rate, decay = dense.rate / slowing, dense.rate_decay / slowing
        return Group(rate, epsilon=group.get("eps", 1e-10), rate_decay=decay, **common)
    return Group(dense.rate, **common)


def _as_bytes(data: bytes, width: int) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).reshape(-1, width).copy())


def _from_bytes(values: torch.Tensor) -> bytes:
    return as_array(values).astype(np.uint8).tobytes()


def optimizer_state(layer: TableModule) -> dict[str, torch.Tensor]:
    """The rows' state, for an optimizer's state_dict. What is no float is bytes, one to a column,
    since loading converts all of it to the weight's type."""
    rows = layer._rows
    if not (layer.rows_in_state_dict and rows.is_attached) or rows.method == "sgd":
        return {}
    ids, values = layer.table.read(with_state=True)
    steps, job, before_job = progress(rows)
    state = {
        "step": torch.tensor(steps, dtype=torch.float32, device="cpu"),
        "job": _as_bytes(f"{job} {before_job}".encode(), 1),
        "ids": _as_bytes(ids.tobytes(), 8),
        "rows": torch.from_numpy(values[:, rows.width :].copy()),
    }
    return state if len(ids) else {}


def load_optimizer_state(layer: TableModule, state: Mapping[str, Any]) -> None:
    """Also takes that of a torch.nn.Embedding under Adagrad, Adam or SparseAdam."""
    rows = layer._rows
    parts = [state[x] for x in ("rows", "sum", "exp_avg", "exp_avg_sq") if len(state.get(x, ()))]
    if not parts:
        return
    if rows.has_stepped:
        raise UsageError(
            f"the optimizer's state for {rows} was loaded after its training had begun, and a "
            "table cannot be set back. Load it before the first step"
        )
    ids = np.arange(len(parts[0]))
    if "ids" in state:
        ids = np.frombuffer(_from_bytes(state["ids"]), np.int64)
    rows.settle()
    rows.write(Given(ids, rows.read(ids), np.concatenate([*map(as_array, parts)], axis=1)))
    job, before_job = _from_bytes(state["job"]).decode().split(" ") if "job" in state else ("", "0")
    rows.resumed = Resumed(int(state["step"]), job, int(before_job))


def push(layer: TableModule, session: Session) -> None:
    rows, weight = layer._rows, layer.weight
    gradients, ids = weight.grad, weight.gradient_ids
    if session is not rows.session:
        if gradients is None or rows.is_attached:  # another optimizer has taken it over
            return
        raise UsageError(
            "an Embedding was loaded after its training had begun. A table cannot be set back, "
            "so only a new optimizer can train those rows"
        )
    rows.settle()
    rows.has_stepped = True
    if gradients is None or ids is None or rows.table is None:
        return
    if gradients._version and not gradients.any():  # zero_grad(set_to_none=False)
        return
    if gradients.shape != (len(ids), rows.width):
        raise UsageError(
            f"the script has replaced the gradient of {rows}, which has a row for each id of the "
            "batch. Change it in place instead"
        )
    rows.pushed = ids if rows.pushed is None else np.union1d(rows.pushed, ids)
    # The script may change its own gradient before the ticket ends.
    session._work.rows.append((rows.table._index, ids, as_array(gradients)))


def after_push(layers: Iterable[TableModule], session: Session) -> None:
    """Before the wait for its reply."""
    renew_prefetches(session)
    for layer in layers:
        rows = layer._rows
        if rows.session is session:
            rows.awaits_step, rows.has_stepped, rows.pushed = False, True, None
            rows.first_rows.clear()
