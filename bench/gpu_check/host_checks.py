"""What the host has, and which of its GPUs each task gets."""

import json
import re
import shutil
import sys
from typing import Any

from context import MONSOON, Command, Context, Failed

# Prints what CUDA shows this process. With an argument, it then waits to be ended.
PROBE = """
import ctypes, json, os, signal, sys
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(0)
if driver.cuInit(0) == 0:
    driver.cuDeviceGetCount(ctypes.byref(count))
seen = {"count": count.value, "names": os.environ.get("CUDA_VISIBLE_DEVICES")}
os.write(1, (json.dumps(seen) + "\\n").encode())
if sys.argv[1:]:
    signal.pause()
"""
# The worker cannot count the stand-in's GPUs as it does real ones, so they are named.
TWO_STANDIN_GPUS = {"STANDIN_GPUS": "h100,h100", "CUDA_VISIBLE_DEVICES": "0,1"}


def doctor(context: Context) -> str:
    if shutil.which("nvidia-smi"):
        context.start("nvidia-smi").process.wait()  # for the log
    command = context.run(MONSOON, "doctor")
    context.note_slower_ways(command)
    device: str = re.findall(r"--device auto +(.*)", command.output())[0]
    if not device.startswith("GPU"):
        raise Failed(device)
    return device


def variables_for(context: Context) -> dict[str, Any]:
    return TWO_STANDIN_GPUS if context.is_rehearsal else {}


def probes_in(command: Command) -> list[Any]:
    return [json.loads(text) for text in re.findall(r'\{"count".*\}', command.log())]


def count_gpus(context: Context) -> int:
    probe = context.start(sys.executable, "-c", PROBE, **variables_for(context))
    return int(probe.wait().result()["count"])


def gpus_under_run(context: Context) -> str:
    """Each task's first GPU, which is the one that `.cuda()` takes, must be its own."""
    gpus = count_gpus(context)
    tasks = max(2, gpus)
    words = [MONSOON, "run", f"--workers={tasks}", "--", sys.executable, "-c", PROBE]
    seen = probes_in(context.start(*words, **variables_for(context)).wait())
    firsts = {(each["names"] or "0").split(",")[0] for each in seen}
    if len(seen) != tasks or not all(each["count"] for each in seen) or len(firsts) != gpus:
        raise Failed(f"{tasks} tasks on {gpus} GPUs saw {seen}")
    return f"{tasks} tasks began on {gpus} of {gpus} GPUs"


def gpus_on_cluster(context: Context) -> str:
    """While one job has reserved every GPU, a job that asks for none must see none."""
    gpus, variables = count_gpus(context), variables_for(context)
    file = context.folder / "scheduler" / "cluster.json"
    scheduler = context.start(MONSOON, "scheduler", f"--state={file.parent}")
    scheduler.wait_until(file.exists)
    context.start(MONSOON, "server", f"--cluster={file}")
    flags = [f"--cluster={file}", f"--state={context.folder / 'worker'}", "--slots=2"]
    if context.is_rehearsal:
        flags.append(f"--gpus={gpus}")
    context.start(MONSOON, "worker", *flags, **variables)

    submit = [MONSOON, "submit", f"--cluster={file}", "--follow"]
    probe = ["--", sys.executable, "-c", PROBE]
    holder = context.start(*submit, f"--gpus={gpus}", *probe, "wait")
    holder.wait_until(lambda: probes_in(holder))
    counts = [probes_in(job)[0]["count"] for job in (holder, context.run(*submit, *probe))]
    detail = f"a task that reserved {gpus} saw {counts[0]}, and one beside it saw {counts[1]}"
    if counts != [gpus, 0]:
        raise Failed(detail)
    return detail
