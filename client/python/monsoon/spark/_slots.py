"""How many training tasks the Spark cluster has room for, and how much each is to take."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyspark import SparkContext
from pyspark.resource import ResourceProfile, ResourceProfileBuilder, TaskResourceRequests

from ..errors import MonsoonError

_LOOK_S = 0.2


@dataclass
class Layout:
    tasks: int
    threads: int
    profile: ResourceProfile | None


def _executor_cores(context: Any) -> list[int]:
    listed = context._jsc.sc().statusStore().executorList(True)
    executors = [listed.apply(index) for index in range(listed.size())]
    return [cores for executor in executors if (cores := executor.totalCores())]


def _expected_executors(context: SparkContext) -> int | None:
    """How many there will be once all have started, where that is known."""
    if local := re.fullmatch(r"local(?:-cluster\[\s*(\d+).*|\[.*)?", str(context.master)):
        return int(local[1] or 1)
    instances = context.getConf().get("spark.executor.instances")
    return int(instances) if instances and not str(context.master).startswith("spark:") else None


def plan_tasks(
    context: SparkContext, asked: int | None, timeout_s: float, say: Callable[[str], None]
) -> Layout:
    """By default a task for each executor, with all its cores; with GPUs, one for each GPU."""
    conf = context.getConf()
    task_cpus = int(float(conf.get("spark.task.cpus", "1")))
    task_gpus = float(conf.get("spark.task.resource.gpu.amount", "0"))
    gpus = int(conf.get("spark.executor.resource.gpu.amount", "0")) if task_gpus else 0
    if conf.get("spark.dynamicAllocation.enabled", "false").lower() == "true":
        # Spark starts executors for the tasks that wait, and so only time will tell.
        return Layout(asked or max(1, len(_executor_cores(context))), task_cpus, None)

    def slots_of(cores: int) -> int:
        return min(cores // task_cpus, int(gpus / task_gpus) if gpus else cores)

    expected, deadline, has_said = _expected_executors(context), time.monotonic() + timeout_s, False
    while True:
        cores = _executor_cores(context)
        slots, are_all_here = sum(map(slots_of, cores)), len(cores) >= (expected or math.inf)
        is_late = time.monotonic() > deadline
        if slots >= (asked or 1) and (asked or not expected or are_all_here or is_late):
            break
        most = expected * slots_of(max(cores)) if expected and cores else math.inf
        if is_late or (asked or 1) > most:
            raise MonsoonError(
                f"training needs {asked or 1} task slots at once, but Spark has {slots} on "
                f"{len(cores)} executor(s); lower `workers`, or ask for more executors"
            )
        if not has_said:
            say(f"Waiting for executors; there are {len(cores)}, with {slots} task slots")
        has_said = True
        time.sleep(_LOOK_S)

    tasks = asked or sum(min(slots_of(count), gpus or 1) for count in cores)
    each = math.ceil(tasks / len(cores))
    threads = max(task_cpus, min(cores) // each)
    if threads == task_cpus or re.fullmatch(r"local(\[.*)?", str(context.master)):
        return Layout(tasks, threads, None)
    # A task that takes its part of the executor's cores also keeps Spark from crowding them.
    requests = TaskResourceRequests().cpus(threads)
    if task_gpus:
        requests.resource("gpu", task_gpus)
    return Layout(tasks, threads, ResourceProfileBuilder().require(requests).build)
