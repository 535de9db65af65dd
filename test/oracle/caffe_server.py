"""Answers questions about nets with real Caffe: one JSON request and one reply a line.

It runs in Caffe's own Python, which may be as old as 3.6. Caffe aborts on a net that it refuses,
so each request is served by a forked child, and the reply is then null.
"""

import json
import os
import resource
import sys
import zlib

import caffe
import h5py
import numpy as np

BATCHES = 3


def draws(seed, name):
    return np.random.RandomState(zlib.crc32(f"{seed} {name}".encode()))


def write_sources(request):
    for name, (shape, low, high, is_whole) in request["sources"].items():
        size = [BATCHES * shape[0], *shape[1:]]
        values = draws(request["seed"], name).uniform(low, high, size)
        with h5py.File(name + ".h5", "w") as file:
            file[name] = (np.floor(values) if is_whole else values).astype(np.float32)
        with open(name + ".txt", "w") as file:
            file.write(name + ".h5\n")


def fill(net, request):
    """The weights follow from the seed and the layer's name; `jitter` is a relative noise."""
    for name, blobs in net.params.items():
        is_positive = net.layer_dict[name].type == "BatchNorm"
        for index, blob in enumerate(blobs):
            random, shape = draws(request["seed"], f"{name} {index}"), blob.data.shape
            fan_in = np.prod(shape[1:]) if len(shape) > 1 else 1
            values = random.uniform(-1, 1, shape)
            values = 1 + values / 2 if is_positive else values * min(1, 2 / fan_in**0.5)
            blob.data[...] = values * (1 + request.get("jitter", 0) * random.normal(size=shape))


def weights_of(layers):
    return {
        f"{name}[{index}]": np.ravel(blob.data).tolist()
        for name, blobs in layers
        for index, blob in enumerate(blobs)
    }


def survey(request):
    """Each blob's shape and largest magnitude."""
    write_sources(request)
    net = caffe.Net("net.prototxt", caffe.TRAIN)
    fill(net, request)
    net.forward()
    return {name: [b.data.shape, float(np.abs(b.data).max())] for name, b in net.blobs.items()}


def run(request):
    """Two TEST passes, and the solver's steps."""
    write_sources(request)
    net = caffe.Net("net.prototxt", caffe.TEST)
    fill(net, request)
    if not request.get("jitter"):
        net.save("initial.caffemodel")
    blobs = {name: [] for name in request["blobs"]}
    for _ in range(2):
        net.forward()
        for name, batches in blobs.items():
            batches.extend(np.atleast_1d(net.blobs[name].data).tolist())
    solver = caffe.get_solver("solver.prototxt")
    fill(solver.net, request)
    before = weights_of(solver.net.params.items())
    solver.step(request["steps"])
    return {"blobs": blobs, "before": before, "after": weights_of(solver.net.params.items())}


def read_model(request):
    model = caffe.proto.caffe_pb2.NetParameter()
    with open(request["path"], "rb") as file:
        model.ParseFromString(file.read())
    return weights_of((layer.name, layer.blobs) for layer in model.layer)


def main():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    handlers = {"survey": survey, "run": run, "read_model": read_model}
    for line in iter(sys.stdin.readline, ""):
        request = json.loads(line)
        child = os.fork()
        if child == 0:
            status = 1
            try:
                os.chdir(request["folder"])
                print(json.dumps(handlers[request["ask"]](request)), flush=True)
                status = 0
            finally:
                os._exit(status)
        if os.waitpid(child, 0)[1] != 0:
            print("null", flush=True)


if __name__ == "__main__":
    main()
