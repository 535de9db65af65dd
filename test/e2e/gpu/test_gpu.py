"""The GPU path as a user meets it, on the stand-in for CUDA (test/cuda/standin)."""

import ctypes
import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from harness import BUILD, PROGRAM, ROOT
from training import read_model

STANDIN = BUILD / "standin"
MODULE = BUILD / "libmonsoon_cuda.so"
NO_GRAPH = "the step runs without a CUDA graph"
NO_PINNING = "cannot pin memory (operation not supported), so each step makes two more copies"
needs_standin = pytest.mark.skipif(not STANDIN.exists(), reason="built without the CUDA toolkit")


def has_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


needs_no_driver = pytest.mark.skipif(has_driver(), reason="this host has an NVIDIA driver")


class Gpu:
    """The stand-in's settings, and what it has seen."""

    def __init__(self, folder):
        self.traces = folder / "traces"
        self.traces.mkdir()
        self.plans = folder / "cache" / "monsoon" / "plans"
        self.environment = {
            "LD_LIBRARY_PATH": str(STANDIN),
            "STANDIN_TRACE": str(self.traces),
            "XDG_CACHE_HOME": str(folder / "cache"),
        }

    def env(self, **settings):
        inherited = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
        return {**inherited, **self.environment, **settings}

    def count(self, call):
        return sum(path.read_text().count(call) for path in self.traces.iterdir())

    def take_calls(self):
        """One list for each process since the last time."""
        calls = [path.read_text().splitlines() for path in self.traces.iterdir()]
        for path in self.traces.iterdir():
            path.unlink()
        return calls


@pytest.fixture
def gpu(tmp_path):
    return Gpu(tmp_path)


def train(job, gpu, *flags, output="out", status=0, **settings):
    arguments = job.arguments(["--device=gpu", *flags], output)
    return job.monsoon.run(*arguments, status=status, env=gpu.env(**settings)).stderr


def score(monsoon, *flags, status=0, env=None):
    monsoon.write(
        "relu.prototxt",
        """layer { name: "x" type: "DummyData" top: "x" dummy_data_param { shape { dim: 2 } } }
        layer { name: "y" type: "ReLU" bottom: "x" top: "y" }""",
    )
    arguments = ["test", "--model=relu.prototxt", "--iterations=1", *flags]
    return monsoon.run(*arguments, status=status, env=env).stderr.splitlines()[-1]


def largest_difference(job, first, second):
    one, other = read_model(job.model(first)), read_model(job.model(second))
    return max(np.abs(a - b).max() for name in one for a, b in zip(one[name], other[name]))


@needs_no_driver
def test_without_a_driver(monsoon, job):
    assert "no NVIDIA driver" in score(monsoon, "--device=gpu", status=1)
    assert "no NVIDIA driver" in job.fails("--device=gpu")[-1]
    assert re.search("computing on CPU .*no NVIDIA driver", score(monsoon))
    assert "no NVIDIA driver" in monsoon.run("doctor").stdout
    log = job.train("--device=auto", "--set=solver_mode=GPU", "--precision=bf16").stderr
    assert "--device auto chose the CPU: no NVIDIA driver" in log
    assert "Ignoring solver_mode" in log
    assert "the CPU computes in f32" in log


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=needs_no_driver)])
def test_cuda_is_not_loaded_unless_a_gpu_is_opened(monsoon, device):
    score(
        monsoon,
        f"--device={device}",
        env={**os.environ, "LD_DEBUG": "files", "LD_DEBUG_OUTPUT": "loaded"},
    )
    (log,) = monsoon.folder.glob("loaded.*")
    loaded = re.findall(r"calling init: (\S+)", log.read_text())
    assert any("libdnnl" in path for path in loaded)
    assert not [path for path in loaded if re.search("cuda[^/]*$|libcublas|libcudnn", path)]


@needs_standin
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"STANDIN_GPUS": ""}, "no GPU: the NVIDIA driver finds none"),
        ({"CUDA_VISIBLE_DEVICES": ""}, 'no GPU is visible with CUDA_VISIBLE_DEVICES=""'),
        ({"STANDIN_DRIVER": "12040"}, "driver is too old: it runs CUDA 12.4"),
        ({"MONSOON_CUDA_MODULE": "absent.so"}, "no CUDA module at absent.so"),
        ({"MONSOON_CUDA_MODULE": "./relu.prototxt"}, "the CUDA module does not load"),
        ({"MONSOON_CUDA_MODULE": str(STANDIN / "libcuda.so.1")}, "from another build"),
        ({"MONSOON_LOCAL_RANK": "first"}, 'MONSOON_LOCAL_RANK is "first"'),
    ],
)
def test_what_is_missing_is_named(monsoon, gpu, settings, cause):
    assert cause in score(monsoon, "--device=gpu", status=1, env=gpu.env(**settings))
    fallback = score(monsoon, "--device=auto", env=gpu.env(**settings))
    assert fallback.startswith("computing on CPU") and cause in fallback


@needs_standin
def test_an_old_gpu_has_only_float32(monsoon, gpu):
    env = gpu.env(STANDIN_GPUS="t4")
    assert "computing on GPU 0 (stand-in for Tesla T4" in score(monsoon, env=env)
    refusal = score(monsoon, "--device=gpu", "--precision=bf16", status=1, env=env)
    assert "compute capability 7.5, and --precision bf16 needs 8.0" in refusal


@needs_standin
def test_doctor(monsoon, gpu):
    report = monsoon.run("doctor", env=gpu.env(STANDIN_GPUS="h100,a100")).stdout
    assert re.search(r"GPU 1 +stand-in for NVIDIA A100.*compute capability 8\.0, 42 GB", report)
    assert re.search(r"CUDA 13\.\d+, cuBLAS 13\.\d+\.\d+, cuDNN 9\.\d+\.\d+", report)
    assert re.search(r"--device auto +GPU 0", report)
    assert "libzmq" in report and str(MODULE) in report
    assert re.search(r"Pinning +works", report)
    assert NO_PINNING in monsoon.run("doctor", env=gpu.env(STANDIN_REFUSE="pinning")).stdout


@needs_standin
@pytest.mark.parametrize(
    ("refused", "notice"), [("pinning", NO_PINNING), ("capture", NO_GRAPH), ("graphs", NO_GRAPH)]
)
def test_a_slower_way_is_logged_once_and_gives_the_same_model(job, gpu, refused, notice):
    assert notice not in train(job, gpu, "--consistency=sync", output="usual")
    assert train(job, gpu, "--consistency=sync", STANDIN_REFUSE=refused).count(notice) == 1
    assert job.model().read_bytes() == job.model("usual").read_bytes()


@needs_standin
def test_engines_are_chosen_when_none_can_be_timed_as_a_graph(job, gpu):
    job.train(output="cpu")
    log = train(job, gpu, STANDIN_REFUSE="graphs")
    assert NO_GRAPH in log and "slow kernel" not in log
    assert largest_difference(job, "cpu", "out") < 1e-5


@needs_standin
@pytest.mark.parametrize("precision", ["f32", "tf32", "bf16"])
def test_divergence_before_a_fused_relu_is_reported_as_on_the_cpu(job, gpu, precision):
    """The convolution is frozen, so the NaN can reach a gradient only through its ReLU."""
    job.monsoon.write("net.prototxt", (ROOT / "bench/gpu_check/diverging.prototxt").read_text())
    job.monsoon.write("solver.prototxt", 'net: "net.prototxt" lr_policy: "fixed" max_iter: 3')
    assert "NaN" in job.fails("--set=base_lr=0.1")[-1]
    log = train(job, gpu, "--set=base_lr=0.1", f"--precision={precision}", status=1)
    assert "NaN" in log.splitlines()[-1]


@needs_standin
def test_each_task_takes_its_own_visible_gpu(job, gpu):
    settings = {"STANDIN_GPUS": "t4,h100,a100", "CUDA_VISIBLE_DEVICES": "1,2"}
    train(job, gpu, "--workers=2", "--consistency=sync", "--max-iter=200", **settings)
    chosen = sorted(calls[0] for calls in gpu.take_calls())
    assert chosen == ["cudaSetDevice a100", "cudaSetDevice h100"]


@needs_standin
def test_a_task_whose_gpu_will_not_open_says_so(job, gpu):
    flags = ["--device=auto", "--workers=2", "--precision=tf32", "--consistency=sync"]
    log = train(job, gpu, *flags, STANDIN_GPUS="h100,t4")
    assert log.count("chose the CPU for a task: GPU 1 (stand-in for Tesla T4) has compute") == 1


@needs_standin
def test_out_of_memory_names_the_need(job, gpu):
    job.edit("net.prototxt", "num_output: 16", "num_output: 200000")
    last = train(job, gpu, status=1, STANDIN_MEMORY_MB="100").splitlines()[-1]
    needed = re.search(r"needs at least (\d+) MB, and 66 of 100 MB are free", last)
    assert needed, last
    assert int(needed[1]) > 2 * 200000 * 64 * 4 / 1e6  # the layer's weights and their gradient
    assert "smaller batch_size" in last and "iter_size" in last


@needs_standin
@pytest.mark.parametrize("consistency", ["async", "sync"])
def test_no_room_for_a_workspace_is_out_of_memory_too(job, gpu, consistency):
    """The buffers fit, but not the bfloat16 copy of the images that every engine needs."""
    job.monsoon.write(
        "net.prototxt",
        """layer { name: "x" type: "DummyData" top: "x"
          dummy_data_param { shape { dim: [100, 100, 50, 50] } } }
        layer { name: "y" type: "Convolution" bottom: "x" top: "y" loss_weight: 1
          convolution_param { num_output: 1 kernel_size: 1 } }""",
    )
    job.monsoon.write("solver.prototxt", 'net: "net.prototxt" lr_policy: "fixed" max_iter: 1')
    flags = ["--set=base_lr=0.1", "--precision=bf16", f"--consistency={consistency}"]
    log = train(job, gpu, *flags, status=1, STANDIN_MEMORY_MB="160", STANDIN_DRY="1")
    needed = re.search(r"needs at least (\d+) MB, and 126 of 160 MB are free", log)
    assert needed and int(needed[1]) > 150, log
    assert "slow kernel" not in log


@needs_standin
def test_a_fault_ends_only_its_task(job, gpu):
    flags = ["--consistency=sync", "--workers=2"]
    train(job, gpu, *flags, output="calm")
    log = train(job, gpu, *flags, output="stormy", STANDIN_FAULT_AT="30")
    assert "illegal memory access was encountered; ending this task" in log
    assert job.model("stormy").read_bytes() == job.model("calm").read_bytes()


def shares_arrays(server):
    return "monsoon-region" in Path(f"/proc/{server}/maps").read_text()


@needs_standin
@pytest.mark.parametrize("flags", [["--replicas=2"], ["--replicas=1", "--codec=int8"]])
def test_arrays_are_pinned_again_when_a_server_is_lost(job, gpu, flags):
    """The task then moves its arrays to new pages, out of that server's reach."""
    flags = ["--device=gpu", "--consistency=sync", "--servers=2", *flags]
    flags += ["--checkpoint-interval=1", "--set=test_interval=50"]
    job.environment = gpu.env(TMPDIR=str(job.temporary))
    with job.running(*flags, output="hurt") as run:
        run.wait_for_iteration(100)
        pinnings = gpu.count("cudaHostRegister")
        job.edit("solver.prototxt", "base_lr: 0.01", "base_lr: 0.02")  # for the user's next job
        os.kill(next(filter(shares_arrays, run.descendants()["server"])), signal.SIGKILL)
        run.wait_for(lambda: gpu.count("cudaHostRegister") > pinnings, "new pinning")
        run.wait_for_iteration(run.iteration() + 100)
        run.interrupt()
    assert len(gpu.take_calls()) == 1  # so the task was not replaced
    job.edit("solver.prototxt", "base_lr: 0.02", "base_lr: 0.01")
    calm_log = job.train(*flags, "--max-iter", job.summary("hurt")["iterations"]).stderr
    assert job.model("hurt").read_bytes() == job.model().read_bytes()
    assert re.findall(r"Iteration \d+: test.*", run.log())[-1] in calm_log


@needs_standin
@pytest.mark.parametrize(
    ("flags", "kernels", "tolerance"),
    [
        (["--set=iter_size=3"], set(), 1e-5),
        (["--set=clip_gradients=0.3", "--set=iter_size=2"], {"clip_scale", "encode"}, 1e-5),
        (["--set=clip_gradients=0.3", "--consistency=sync", "--codec=bf16"], {"encode"}, 1e-4),
        (["--codec=int8"], {"encode"}, 1e-3),
    ],
)
def test_training_matches_the_cpu(job, gpu, flags, kernels, tolerance):
    """With a codec, a difference in the last bit can tip a value's rounding."""
    job.train(*flags, output="cpu")
    train(job, gpu, *flags, output="gpu")
    assert largest_difference(job, "cpu", "gpu") < tolerance
    (calls,) = gpu.take_calls()
    launched = {
        name for name in ("clip_scale", "encode") if f"cudaLaunchKernel mn_{name}_kernel" in calls
    }
    assert launched == kernels


@needs_standin
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_lower_precisions_train_with_float32_weights(job, gpu, precision):
    job.train(output="cpu")
    assert f", {precision})" in train(job, gpu, f"--precision={precision}", output="gpu")
    assert 1e-5 < largest_difference(job, "cpu", "gpu") < 2e-2
    assert job.summary("gpu")["test"]["accuracy"] == 1
    weights = read_model(job.model("gpu"))["hidden"][0].astype(np.float32)
    assert (weights.view(np.uint32) & 0x1FFF).any()


def timed_plans(calls):
    """The two graphs of the training net and the test net are not for timing."""
    return sum(call.startswith("cudaGraphInstantiate") for call in calls) - 2


@needs_standin
def test_plans_are_timed_once_and_never_in_sync_mode(job, gpu):
    train(job, gpu, "--consistency=sync")
    assert timed_plans(*gpu.take_calls()) == 0 and not gpu.plans.exists()
    train(job, gpu)
    assert timed_plans(*gpu.take_calls()) > 2
    train(job, gpu)
    assert timed_plans(*gpu.take_calls()) == 0
    for path, damage in zip(gpu.plans.iterdir(), ["", "99\n", "\0"]):
        path.write_text(damage + path.read_text().partition("\n")[2])
    train(job, gpu)
    assert timed_plans(*gpu.take_calls()) > 2


def steady_step(job, gpu):
    """The calls of a step, and the number of nodes in its graph."""
    train(job, gpu, "--consistency=sync", "--set=test_interval=0", "--set=test_iter=1")
    (calls,) = gpu.take_calls()
    launches = [i for i, call in enumerate(calls) if call == "cudaGraphLaunch"][:40]
    nodes = next(int(call.split()[1]) for call in calls if call.startswith("cudaGraphInstantiate"))
    counts = Counter(calls[launches[0] : launches[-1]])
    return {call: round(count / 39) for call, count in counts.items()}, nodes


@needs_standin
def test_a_steady_step_is_one_launch_whatever_the_element_wise_layers(job, gpu):
    short_calls, short_nodes = steady_step(job, gpu)
    assert short_calls == {
        "cudaMemcpyAsync": 1,  # these three send the batch
        "cudaEventRecord": 1,
        "cudaStreamWaitEvent": 1,
        "cudaGraphLaunch": 1,
        "cudaEventSynchronize": 1,  # for each bucket of gradients
        "cudaStreamSynchronize": 1,
    }
    chain = "".join(
        f'layer {{ name: "e{i}" type: "{kind}" bottom: "hidden" top: "hidden" }}\n'
        for i, kind in enumerate(["TanH", "ReLU", "Sigmoid"] * 3)
    )
    job.edit("net.prototxt", 'layer {\n  name: "drop"', chain + 'layer {\n  name: "drop"')
    assert steady_step(job, gpu) == (short_calls, short_nodes)


@needs_standin
@pytest.mark.parametrize("schedule", ["lazy", "eager"])
def test_winograd_engines_get_planar_images(gpu, schedule):
    """cuDNN offers them for an A100, and not for an H100."""
    env = gpu.env(STANDIN_GPUS="a100", STANDIN_REFUSE="channels-last", STANDIN_SCHEDULE=schedule)
    subprocess.run([BUILD / "test_gpu_ops", "test_convolutions"], env=env, check=True)
    (calls,) = gpu.take_calls()
    assert "cudaLaunchKernel mn_transpose_kernel" in calls


@needs_standin
@pytest.mark.parametrize("schedule", ["lazy", "eager"])
def test_conformance(gpu, schedule):
    command = [sys.executable, ROOT / "test" / "conform", "--device=gpu", "--jobs=2", PROGRAM]
    env = gpu.env(STANDIN_SCHEDULE=schedule, STANDIN_TRACE="")
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


@needs_standin
@pytest.mark.parametrize(
    ("bug", "schedule", "program", "sign"),
    [
        ("weights_not_awaited", "lazy", "test_gpu_step", "FAILED"),
        ("inputs_not_awaited", "lazy", "test_gpu_step", "FAILED"),
        ("gradient_sent_early", "eager", "test_gpu_step", "FAILED"),
        ("gradient_not_awaited", "lazy", "test_gpu_step", "FAILED"),
        ("stream_not_joined", "lazy", "test_gpu_step", "a captured stream was not joined"),
        ("leading_dimension_swapped", "lazy", "test_gpu_ops", "a matrix does not lie in"),
        ("batch_frozen_by_capture", "lazy", "test_gpu_step", "FAILED"),
        ("allocation_in_capture", "lazy", "test_gpu_step", "not permitted during a capture"),
        ("host_reads_device_memory", "lazy", "test_gpu_step", "Segmentation fault"),
    ],
)
def test_the_standin_catches_a_planted_bug(gpu, bug, schedule, program, sign):
    test = "test_matrix_products" if program == "test_gpu_ops" else "test_each_step_*"

    def run(module):
        env = gpu.env(
            STANDIN_SCHEDULE=schedule, MONSOON_CUDA_MODULE=str(module), MN_PLANTED_BUG=bug
        )
        return subprocess.run(
            [BUILD / program, test], env=env, capture_output=True, text=True, check=False
        )

    assert run(MODULE).returncode == 0
    result = run(BUILD / "libcuda_with_bugs.so")
    if bug in ("stream_not_joined", "allocation_in_capture"):  # these spoil only the graph
        assert result.returncode == 0 and NO_GRAPH in result.stderr
    else:
        assert result.returncode != 0
    assert sign in result.stdout + result.stderr
    assert "--device gpu:" not in result.stdout + result.stderr  # so the copy did load


@needs_standin
def test_bench_time_checks_and_times_each_layer(job, gpu):
    flags = ["--model=net.prototxt", "--device=gpu", "--iterations=2", "--json"]
    report = json.loads(job.monsoon.run("bench", "time", *flags, env=gpu.env()).stdout)
    assert "CPU" not in report["device"] and report["verified_against"] == "plain loops"
    conv = next(layer for layer in report["layers"] if layer["name"] == "conv")
    assert conv["forward_ms"] > 0 and conv["backward_ms"] > 0
