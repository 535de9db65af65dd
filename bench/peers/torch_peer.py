#!/usr/bin/env python3
"""Time eager PyTorch training the net in a prototxt file, and print JSON.

It knows the layers of the example nets. A step is forward, backward and SGD with momentum, on
a batch that is already on the device. The faster of the two memory formats counts.
"""

import argparse
import importlib
import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# By name, since the type checker runs where PyTorch is not installed.
torch = importlib.import_module("torch")
nn = torch.nn

Message = defaultdict[str, list[Any]]
FASHION_IMAGE = (1, 28, 28)


def read_message(tokens: Iterator[str]) -> Message:
    message: Message = defaultdict(list)
    for name in tokens:
        if name == "}":
            break
        value = next(tokens)
        message[name].append(read_message(tokens) if value == "{" else value.strip('"'))
    return message


def training_layers(path: Path) -> list[Message]:
    tokens = iter(re.findall(r'"[^"]*"|[{}]|[^\s:{}]+', path.read_text()))
    layers = read_message(tokens)["layer"]
    return [each for each in layers if all(rule["phase"] != ["TEST"] for rule in each["include"])]


def number(settings: Message, name: str, default: int = 0) -> int:
    return int(settings[name][0]) if settings[name] else default


def pooling(settings: Message) -> Any:
    if settings["global_pooling"] == ["true"]:
        return nn.AdaptiveAvgPool2d(1)
    kind = nn.AvgPool2d if settings["pool"] == ["AVE"] else nn.MaxPool2d
    window = number(settings, "kernel_size"), number(settings, "stride", 1), number(settings, "pad")
    return kind(*window, ceil_mode=True)


def module_for(layer: Message, x: Any) -> Any:
    """A Scale is taken to follow a BatchNorm, which has it built in here."""
    kind = layer["type"][0]
    if kind == "Convolution":
        settings = layer["convolution_param"][0]
        return nn.Conv2d(
            x.shape[1],
            number(settings, "num_output"),
            number(settings, "kernel_size"),
            number(settings, "stride", 1),
            number(settings, "pad"),
            groups=number(settings, "group", 1),
            bias=settings["bias_term"] != ["false"],
        )
    if kind == "InnerProduct":
        outputs = number(layer["inner_product_param"][0], "num_output")
        return nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), outputs))
    if kind == "LRN":
        settings = layer["lrn_param"][0]
        alpha, beta = float(settings["alpha"][0]), float(settings["beta"][0])
        return nn.LocalResponseNorm(number(settings, "local_size", 5), alpha, beta)
    makers: dict[str, Any] = {
        "Pooling": lambda: pooling(layer["pooling_param"][0]),
        "BatchNorm": lambda: nn.BatchNorm2d(x.shape[1]),
        "Scale": lambda: None,
        "ReLU": lambda: nn.ReLU(inplace=True),
        "Dropout": nn.Dropout,
        "Eltwise": lambda: torch.add,
        "SoftmaxWithLoss": nn.CrossEntropyLoss,
    }
    return makers[kind]()


class Net:
    def __init__(self, path: Path, device: str, memory_format: Any) -> None:
        source, *layers = training_layers(path)
        self.reads_fashion = bool(source["data_param"])
        if self.reads_fashion:
            shape = [number(source["data_param"][0], "batch_size"), *FASHION_IMAGE]
        else:
            shape = [int(dim) for dim in source["dummy_data_param"][0]["shape"][0]["dim"]]
        self.batch_size = shape[0]
        self.inputs = {
            "data": torch.rand(shape, device=device).to(memory_format=memory_format),
            "label": torch.randint(10, shape[:1], device=device),
        }
        self.steps: list[tuple[Any, list[str], str]] = []
        self.parameters: list[Any] = []
        blobs = dict(self.inputs)
        for layer in layers:
            module = module_for(layer, blobs[layer["bottom"][0]])
            if module is None:
                continue
            if isinstance(module, nn.Module):
                self.parameters += module.to(device, memory_format=memory_format).parameters()
            self.steps.append((module, layer["bottom"], layer["top"][0]))
            with torch.no_grad():
                blobs[layer["top"][0]] = module(*(blobs[name] for name in layer["bottom"]))
        self.last_readers = {name: at for at, step in enumerate(self.steps) for name in step[1]}

    def scores(self) -> Any:
        """Keeps only the blobs that a later layer reads, as a net written by hand would."""
        blobs = dict(self.inputs)
        for at, (module, bottoms, top) in enumerate(self.steps[:-1]):
            result = module(*[blobs[name] for name in bottoms])
            for name in bottoms:
                if self.last_readers[name] == at:
                    del blobs[name]
            blobs[top] = result
        return result

    def loss(self) -> Any:
        return self.steps[-1][0](self.scores(), self.inputs["label"])


def samples_per_second(net: Net, args: argparse.Namespace) -> float:
    optimizer = torch.optim.SGD(net.parameters, lr=1e-4, momentum=0.9, weight_decay=5e-4)

    def seconds_for(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(args.device, torch.bfloat16, enabled=args.precision == "bf16"):
                loss = net.loss()
            loss.backward()
            optimizer.step()
        if not torch.isfinite(loss):  # which also waits for the device
            raise SystemExit("the loss is not finite")
        return time.perf_counter() - start

    seconds_for(2)
    steps = max(1, int(args.seconds / seconds_for(2) * 2))
    return steps * net.batch_size / seconds_for(steps)


def bus_seconds(parameters: int, device: str) -> float:
    """The least time in which that many floats go from pinned memory to the device, and back."""
    host = torch.zeros(parameters, pin_memory=device == "cuda")
    there, times = torch.empty(parameters, device=device), []
    for _ in range(5):
        start = time.perf_counter()
        there.copy_(host, non_blocking=True)
        host.copy_(there, non_blocking=True)
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--precision", choices=["f32", "tf32", "bf16"], default="f32")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=1)
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = args.precision != "f32"
    torch.backends.cuda.matmul.allow_tf32 = args.precision != "f32"
    rates = []
    for memory_format in (torch.contiguous_format, torch.channels_last):
        net = Net(args.model, args.device, memory_format)
        rates.append(samples_per_second(net, args))
    parameters = sum(each.numel() for each in net.parameters)
    report = {"torch": torch.__version__, "parameters": parameters}
    report["bus_seconds"] = bus_seconds(parameters, args.device)
    print(json.dumps({**report, "samples_per_second": max(rates)}))


if __name__ == "__main__":
    main()
