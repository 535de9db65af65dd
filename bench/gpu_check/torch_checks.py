"""The checks and timings of the PyTorch client. The scripts that they run import PyTorch."""

import sys
from typing import Any

from context import BUNDLE, CORES, MONSOON, Command, Context, Failed

TWO_IN_SYNC = ["--workers=2", "--consistency=sync"]
# Those of torch_against_optim.py, each with the flags of `monsoon run`, or None for plain Python.
CASES = {
    "sync": TWO_IN_SYNC,
    "async": ["--consistency=async"],
    "sync-autocast": TWO_IN_SYNC,
    "sync-GradScaler": TWO_IN_SYNC,
    "group": ["--processes=2"],  # over NCCL, if the host has two GPUs
    "groups-GradScaler": [*TWO_IN_SYNC, "--processes=2"],
    **dict.fromkeys(["float32", "overlap", "autocast", "bf16-weights", "GradScaler", "tables"]),
    **dict.fromkeys(["own-stream", "clipped", "default-dtype", "default-device"]),
}
# Those of torch_timing.py, likewise.
TIMED_WAYS = {"sync": ["--consistency=sync"], "async": ["--consistency=async"], "overlap": []}
COUNTED_WAYS = {"sync": TWO_IN_SYNC, "async": ["--workers=2"], "overlap": []}
MOST_COPIES = 20  # in a step of ResNet-50: five buckets each way, and a few small ones
TARGET_RATIOS = {"resnet50": 0.8}  # of the fastest way to plain PyTorch
LOCAL_TARGET_RATIO = 0.95


def python(context: Context, script: str, *flags: str) -> list[object]:
    device = "cpu" if context.is_rehearsal else "cuda"
    return [sys.executable, BUNDLE / script, f"--device={device}", *flags]


def version(context: Context) -> str:
    """The first import may be slow, and is better kept out of the other checks' time."""
    name = "'CPU tensors'" if context.is_rehearsal else "torch.cuda.get_device_name()"
    script = (
        "import platform, torch; "
        f"print(torch.__version__, 'on Python', platform.python_version(), 'with', {name})"
    )
    return context.run(sys.executable, "-c", script, is_pytorch=True).output().strip()


def against_optim(case: str, context: Context) -> str:
    words = python(context, "torch_against_optim.py", case)
    if (flags := CASES[case]) is not None:
        words = [MONSOON, "run", *flags, "--", *words]
    command = context.start(*words, is_pytorch=True, OMP_NUM_THREADS="2").wait()
    context.note_slower_ways(command)
    return f"within {command.result()['error']:.1e} of torch.optim"


def start_cnn(context: Context, run_flags: list[str], *flags: str) -> Command:
    size = ["--images=3200", "--epochs=1"] if context.is_rehearsal else []
    words = python(context, "torch_fashion.py", f"--data={BUNDLE / 'data'}", *size, *flags)
    run = [MONSOON, "run", "--workers=2", *run_flags, "--"]
    return context.start(*run, *words, is_pytorch=True, OMP_NUM_THREADS="1")


def trained(context: Context, command: Command) -> Any:
    context.note_slower_ways(command.wait())
    result = command.result()
    if not result["accuracy"] >= (0.5 if context.is_rehearsal else 0.8):
        raise Failed(f"accuracy {result['accuracy']:.3f}")
    if command.log().count("began on") != 2:
        raise Failed("a task was replaced")
    return result


def train_cnn(context: Context) -> str:
    return f"accuracy {trained(context, start_cnn(context, []))['accuracy']:.3f}"


def lose_server(context: Context) -> str:
    flags, pause = ["--consistency=sync", "--servers=2", "--replicas=2"], context.folder / "pause"
    command = start_cnn(context, flags, f"--pause={pause}")
    command.wait_until(pause.exists)
    command.kill_server()
    pause.unlink()
    hurt = trained(context, command)
    if hurt["digest"] != trained(context, start_cnn(context, flags))["digest"]:
        raise Failed("the model differs from that of an undisturbed run")
    return f"the same bytes as undisturbed; accuracy {hurt['accuracy']:.3f}"


def count_calls(way: str, context: Context) -> str:
    words = python(context, "torch_timing.py", "resnet50", "--brief", "--count", f"--way={way}")
    command = context.run(MONSOON, "run", *COUNTED_WAYS[way], "--", *words, is_pytorch=True)
    context.note_slower_ways(command)
    found = command.result()
    context.record(**found)
    if not (found["copies"] or context.is_rehearsal):
        context.misses.append("the profiler saw no copies")
    if found["copies"] > MOST_COPIES or found["unpinned_copies"] or found["stream_waits"]:
        context.misses.append(f"the target is {MOST_COPIES} copies, pinned, and only event waits")
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in found.items())


def compare_speed(model: str, context: Context) -> str:
    words = python(context, "torch_timing.py", model, *(["--brief"] * context.is_rehearsal))
    plain = context.run(*words, "--way=plain", is_pytorch=True).result()
    servers = max(1, min(8, CORES // 2))
    context.record(plain=plain, servers=servers)
    ratios = {}
    for way, flags in TIMED_WAYS.items():
        run = [MONSOON, "run", f"--servers={servers}", *flags, "--"]
        command = context.run(*run, *words, f"--way={way}", is_pytorch=True)
        context.note_slower_ways(command)
        context.record(**{f"with_{way}": command.result()})
        ratios[way] = plain["step_ms"] / command.result()["step_ms"]
    shares = ", ".join(f"{way} {ratio:.2f}" for way, ratio in ratios.items())
    detail = f"plain PyTorch takes {plain['step_ms']:.1f} ms a step; of its speed, {shares}"
    if context.is_rehearsal:
        return f"{plain['parameters']} parameters"
    if max(ratios.values()) < TARGET_RATIOS.get(model, 0):
        context.misses.append(f"the target is {TARGET_RATIOS[model]}")
    return detail


def compare_local_steps(context: Context) -> str:
    """GPT-2 small with 16 local steps. Plain PyTorch runs before and after, in case of drift."""
    words = python(context, "torch_timing.py", "gpt2", *(["--brief"] * context.is_rehearsal))
    servers = max(1, min(8, CORES // 2))
    run = [MONSOON, "run", "--workers=2", f"--servers={servers}", "--", *words, "--way=local"]
    plain, found = [context.run(*words, "--way=plain", is_pytorch=True).result()], {}
    for codec in ("f32", "int4"):
        command = context.run(*run, f"--codec={codec}", is_pytorch=True)
        context.note_slower_ways(command)
        found[codec] = command.result()
        context.record(**{f"with_{codec}": found[codec]})
    if context.is_rehearsal:
        return f"{plain[0]['parameters']} parameters"
    plain.append(context.run(*words, "--way=plain", is_pytorch=True).result())
    context.record(plain=plain, servers=servers)
    step_ms = min(each["step_ms"] for each in plain)
    ratios = {codec: step_ms / each["step_ms"] for codec, each in found.items()}
    if ratios["f32"] < LOCAL_TARGET_RATIO:
        context.misses.append(f"the target is {LOCAL_TARGET_RATIO}")
    shares = ", ".join(f"{codec} {ratio:.2f}" for codec, ratio in ratios.items())
    return f"plain PyTorch takes {step_ms:.1f} ms a step; of its speed, {shares}"
