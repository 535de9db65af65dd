"""Times the Caffe trainer beside eager PyTorch, after checking a step against the CPU.

The report has these figures for each net and precision:

pytorch         Samples a second of forward, backward and SGD, on a batch that is on the GPU.
train           Samples a second of `monsoon train` with one worker. AlexNet also has
                train_with_iter_size, with 8 passes to an update.
bus_bound       The samples a second that the bus allows, if each step copies the model both ways.
with_transfers  Samples a second of a step with no servers. compute_only leaves out those copies.
launch_us       The host's time to launch a step.
ops_ms          A step's time by kind of op. Launched one by one, they take longer than a graph.
conversions_ms  The kernels that convert each convolution's operands and result. If bf16 is slower
                than tf32 by less than the difference in this figure, they are the cause.
"""

from typing import Any

from caffe_checks import Training, plain_solver
from context import CORES, PROGRAMS, Command, Context, Failed
from torch_checks import python

# monsoon train's samples a second over PyTorch's. AlexNet is held against the bus instead.
TARGET_RATIOS = {"lenet": 1.2, "resnet20": 1.2, "resnet50": 0.9}
TARGET_LAUNCH_US = 50
TRAINING_S = 2  # at the speed of a step without servers
ITER_SIZE = 8


def time_step(context: Context, net: str, precision: str) -> Command:
    """A step that differs too much from the CPU's has figures too, and a status that says so."""
    flags = [f"--model={net}.prototxt", f"--precision={precision}"]
    flags.append(f"--milliseconds={0 if context.is_rehearsal else 1000}")
    command = context.start(PROGRAMS / "gpu_step", *flags)
    if command.process.wait() != 0 and not command.output():
        raise command.failure()
    return command


def time_training(context: Context, net: str, precision: str, step: Any, iter_size: int) -> float:
    passes = TRAINING_S * step["with_transfers"] / step["batch_size"]
    iterations = 1 if context.is_rehearsal else max(10, int(passes / iter_size))
    servers = 1 if step["parameters"] < 10**6 else max(1, min(8, CORES // 2))
    context.record(servers=servers)
    flags = [f"--precision={precision}", f"--servers={servers}", f"--set=iter_size={iter_size}"]
    training = Training(context, plain_solver(context, net), iterations, *flags)
    return float(training.summary()["samples_per_second"])


def time_pytorch(context: Context, net: str, precision: str, step: Any) -> Any:
    words = python(context, "torch_peer.py", f"{net}.prototxt", f"--precision={precision}")
    seconds = 0 if context.is_rehearsal else 1
    peer = context.run(*words, f"--seconds={seconds}", is_pytorch=True).result()
    if peer["parameters"] != step["parameters"]:
        raise Failed(f"PyTorch's net has {peer['parameters']} parameters, not {step['parameters']}")
    return peer


def compare(net: str, precision: str, context: Context) -> str:
    stepping = time_step(context, net, precision)
    step = stepping.result()
    context.record(**step)
    train = time_training(context, net, precision, step, 1)
    context.record(train=train)
    peer = time_pytorch(context, net, precision, step)
    pytorch, bus = peer["samples_per_second"], step["batch_size"] / peer["bus_seconds"]
    context.record(pytorch=pytorch, bus_bound=bus)

    step_ms = 1000 * step["batch_size"] / step["compute_only"]
    detail = (
        f"{train:.0f} samples a second, {train / pytorch:.2f} times PyTorch; conversions take "
        f"{step['conversions_ms']:.2f} of {step_ms:.2f} ms"
    )
    if net == "alexnet":
        accumulated = time_training(context, net, precision, step, ITER_SIZE)
        context.record(train_with_iter_size=accumulated)
        detail += (
            f"; {train / bus:.2f} of what the bus allows, and with iter_size {ITER_SIZE}, "
            f"{accumulated / pytorch:.2f} times PyTorch"
        )
    context.note_slower_ways(stepping.wait())
    misses = []
    if train / pytorch < TARGET_RATIOS.get(net, 0):
        misses.append(f"the target is {TARGET_RATIOS[net]}")
    if step["launch_us"] >= TARGET_LAUNCH_US:
        misses.append(f"a launch takes {step['launch_us']:.0f} us, not under {TARGET_LAUNCH_US}")
    if context.is_rehearsal:
        judged = "" if precision == "f32" else ", which is only reported in this precision"
        return f"outputs match the CPU's; gradients differ by {step['gradient_error']}{judged}"
    context.misses += misses
    return detail
