"""Train the net in a prototxt file with PyTorch's DistributedDataParallel, and print JSON.

The peer gets its best settings: channels-last, the fused optimizer, gradients that are views of
DDP's buckets, no broadcast of buffers, and all of Fashion-MNIST in memory. With --seconds it times
steps; with --accuracy it trains on the schedule of the example solver until the test set reaches
that, and the tests count. Start-up never does.
"""

import argparse
import gzip
import importlib
import json
import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from fashion import DATASET

from peers.torch_peer import FASHION_IMAGE, Net, nn, torch

distributed = importlib.import_module("torch.distributed")
TEST_BATCH_SIZE = 100


def read_fashion(prefix: str) -> tuple[Any, Any]:
    def read(kind: str, header_bytes: int) -> Any:
        content = gzip.decompress((DATASET / f"{prefix}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header_bytes)

    return read("images-idx3", 16).view(-1, *FASHION_IMAGE), read("labels-idx1", 8).long()


def as_input(images: Any) -> Any:
    return (images / 256).to(memory_format=torch.channels_last)


class Rank:
    def __init__(self, args: argparse.Namespace, rank: int) -> None:
        self.args, self.rank, self.steps_done = args, rank, 0
        self.net = net = Net(args.model, "cpu", torch.channels_last)
        whole = nn.ModuleList(step[0] for step in net.steps if isinstance(step[0], nn.Module))
        whole.forward = net.loss
        for name, parameter in whole.named_parameters():  # Caffe's "xavier" filler
            if parameter.dim() > 1:
                nn.init.kaiming_uniform_(parameter, nonlinearity="linear")
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)
        self.model = nn.parallel.DistributedDataParallel(
            whole, gradient_as_bucket_view=True, broadcast_buffers=False
        )
        self.optimizer = torch.optim.SGD(
            net.parameters, lr=args.rate, momentum=0.9, weight_decay=5e-4, fused=True
        )
        self.data = read_fashion("train") if net.reads_fashion else None

    def step(self) -> float:
        if self.data:
            images, labels = self.data
            size = self.net.batch_size
            batch = (self.steps_done * self.args.ranks + self.rank) % (len(labels) // size)
            rows = slice(batch * size, (batch + 1) * size)
            self.net.inputs = {"data": as_input(images[rows]), "label": labels[rows]}
        self.optimizer.zero_grad()
        loss = self.model()
        loss.backward()
        self.optimizer.step()
        self.steps_done += 1
        return float(loss.detach())

    def seconds_for(self, steps: int) -> float:
        distributed.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            if not abs(self.step()) < float("inf"):
                raise SystemExit("the loss is not finite")
        seconds = torch.tensor(time.perf_counter() - start)
        distributed.all_reduce(seconds, distributed.ReduceOp.MAX)
        return float(seconds)

    def speed(self) -> dict[str, float]:
        self.seconds_for(2)  # DDP rebuilds its buckets in the second
        steps, seconds = 0, 0.0
        while not steps or seconds < self.args.seconds:
            more = max(steps // 2, 2)
            steps, seconds = steps + more, seconds + self.seconds_for(more)
        samples = steps * self.args.ranks * self.net.batch_size
        return {"samples_per_second": samples / seconds}

    def accuracy(self, images: Any, labels: Any) -> float:
        """Each rank scores its share."""
        right = torch.zeros(())
        batches = list(
            zip(images.split(TEST_BATCH_SIZE), labels.split(TEST_BATCH_SIZE), strict=True)
        )
        with torch.no_grad():
            for some_images, some_labels in batches[self.rank :: self.args.ranks]:
                self.net.inputs = {"data": as_input(some_images), "label": some_labels}
                right += (self.net.scores().argmax(1) == some_labels).sum()
        distributed.all_reduce(right)
        return float(right) / len(labels)

    def time_to_accuracy(self) -> dict[str, float]:
        args, test_set = self.args, read_fashion("t10k")
        steps = args.batches // args.ranks
        decay = torch.optim.lr_scheduler.PolynomialLR(self.optimizer, steps)
        self.optimizer.register_step_post_hook(lambda *_: decay.step())
        distributed.barrier()
        start = time.perf_counter()
        while self.steps_done < steps:
            self.seconds_for(args.test_interval // args.ranks)
            if (accuracy := self.accuracy(*test_set)) >= args.accuracy:
                batches, seconds = self.steps_done * args.ranks, time.perf_counter() - start
                return {"seconds": seconds, "batches": batches, "accuracy": accuracy}
        raise SystemExit(f"the accuracy did not reach {args.accuracy}")


def run_rank(rank: int, args: argparse.Namespace, meeting: str) -> None:
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)
    distributed.init_process_group("gloo", meeting, rank=rank, world_size=args.ranks)
    trainer = Rank(args, rank)
    report = trainer.time_to_accuracy() if args.accuracy else trainer.speed()
    peak = re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())
    if rank == 0:
        extra = {"peak_bytes": 1024 * int(peak[0]), "version": torch.__version__}
        print(json.dumps({**report, **extra}), flush=True)
    distributed.barrier()
    os._exit(0)  # Gloo's threads can abort an orderly exit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="of each rank")
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--accuracy", type=float)
    parser.add_argument("--batches", type=int, default=4000, help="over which the rate falls to 0")
    parser.add_argument("--test-interval", type=int, default=400, help="in batches")
    args = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        meeting = f"file://{folder}/meeting"
        torch.multiprocessing.start_processes(
            run_rank, (args, meeting), nprocs=args.ranks, start_method="fork"
        )


if __name__ == "__main__":
    main()
