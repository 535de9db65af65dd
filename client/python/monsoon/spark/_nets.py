"""Solvers and nets as plain dictionaries, which `monsoon outline` reads and this writes back."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyspark import SparkContext

from ..errors import MonsoonError
from ._places import PathLike, Place, on_driver
from ._scratch import run_program

Message = dict[str, Any]

# The layers that Spark can feed, and those that read files of their own.
_FED = {"Data": "data_param", "MemoryData": "memory_data_param", "CoSData": "cos_data_param"}
_LISTED = {"ImageData": "image_data_param", "HDF5Data": "hdf5_data_param"}
_NET_FIELDS = ("net", "net_param", "train_net", "train_net_param", "test_net", "test_net_param")


def to_text(message: Message, indent: str = "") -> str:
    lines = []
    for name, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict) and "=" not in value:
                lines.append(f"{indent}{name} {{\n{to_text(value, indent + '  ')}{indent}}}\n")
            else:
                lines.append(f"{indent}{name}: {_scalar_text(value)}\n")
    return "".join(lines)


def _scalar_text(value: Any) -> str:
    if isinstance(value, dict):
        return str(value["="])
    if isinstance(value, str):
        return '"' + re.sub(r'[\x00-\x1f"\\]', lambda found: f"\\{ord(found[0]):03o}", value) + '"'
    return json.dumps(value)


def source_param(layer: Message) -> Message:
    """The part of a fed layer that has its `source` and `batch_size`."""
    param: Message = layer.setdefault(_FED[layer["type"]], {})
    return param


@dataclass
class Net:
    """One phase's layers, and the small files that they name."""

    name: str
    layers: list[Message]
    path: str  # of the file that it came from
    files: dict[str, bytes] = field(default_factory=dict)

    def copy(self) -> Net:
        return Net(self.name, copy.deepcopy(self.layers), self.path, dict(self.files))

    def fed_layers(self) -> list[Message]:
        return [layer for layer in self.layers if layer["type"] in _FED]

    def has_input(self) -> bool:
        return any(layer["type"] in (*_FED, *_LISTED, "Input") for layer in self.layers)

    def write(self, path: Path) -> None:
        path.write_text(to_text({"name": self.name, "layer": self.layers}), encoding="utf-8")
        for name, contents in self.files.items():
            (path.parent / name).write_bytes(contents)

    def _file_fields(self) -> Iterator[tuple[Message, str]]:
        for layer in self.layers:
            for owner in (layer, *layer.get("cos_data_param", {}).get("top", [])):
                yield owner.get("transform_param", {}), "mean_file"
            if len(layer.get("bottom", [])) < 3:
                yield layer.get("infogain_loss_param", {}), "source"

    def take_in_files(self, context: SparkContext, stem: str) -> None:
        """Reads its mean files, and makes its other paths hold from any folder."""
        folder = Path(self.path).parent
        for owner, key in self._file_fields():
            if key in owner:
                name = f"{stem}-{len(self.files)}.binaryproto"
                self.files[name] = Place(context, owner[key], folder).read()
                owner[key] = name
        for layer in self.layers:
            param = layer.get({**_FED, **_LISTED}.get(layer["type"], ""), {})
            for key in ("source", "root_folder"):
                local = param.get(key) and on_driver(param[key], folder)
                if local and not param[key].startswith("/") and local.exists():
                    param[key] = f"file:{local}" if key == "source" else f"{local}/"

    def fed_by_rows(self) -> Net:
        """The same net, with every input taken from a DataFrame."""
        net = self.copy()
        for index, layer in enumerate(net.layers):
            if layer["type"] in _LISTED:
                raise MonsoonError(
                    f'layer "{layer["name"]}": a DataFrame cannot feed {layer["type"]}; '
                    "use MemoryData, CoSData, Data or Input"
                )
            if layer["type"] == "Input":
                net.layers[index] = _input_as_columns(layer)
        if not net.fed_layers():
            raise MonsoonError(f"{self.path} has no layer that a DataFrame can feed")
        return net

    def needed_for(self, blobs: Sequence[str]) -> Net:
        """Leaves out the layers, and so the columns, that these blobs do not depend on."""
        known = dict.fromkeys(top for layer in self.layers for top in layer.get("top", []))
        for blob in blobs:
            if blob not in known:
                raise MonsoonError(f'{self.path} has no blob "{blob}"; it has {", ".join(known)}')
        net, needed, kept = self.copy(), set(blobs), []
        for layer in reversed(net.layers):
            tops = layer.get("top", [])
            used = [index for index, top in enumerate(tops) if top in needed]
            if not used:
                continue
            needed = needed - set(tops) | set(layer.get("bottom", []))
            _drop_other_tops(layer, used)
            kept.append(layer)
        net.layers = kept[::-1]
        return net

    def predictions(self) -> list[str]:
        """What the first loss or accuracy judges, or else the last layer's tops."""
        for layer in self.layers:
            if layer["type"].endswith(("Loss", "Accuracy")):
                return list(layer.get("bottom", [])[:1])
        return list(self.layers[-1].get("top", []))

    def time_major_blobs(self) -> set[str]:
        """Those that descend from a transposed top, and so have the batch as their second axis."""
        found: set[str] = set()
        for layer in self.layers:
            columns = layer.get("cos_data_param", {}).get("top", [])
            tops = layer.get("top", [])
            found |= {top for top, column in zip(tops, columns) if column.get("transpose")}
            if found & set(layer.get("bottom", [])):
                found |= set(tops)
        return found

    def is_token_input(self, blob: str) -> bool:
        """Whether only Embed layers read it, or recurrent layers as their sequence marks."""
        uses = [
            (layer["type"], index)
            for layer in self.layers
            for index, bottom in enumerate(layer.get("bottom", []))
            if bottom == blob
        ]
        return bool(uses) and set(uses) <= {("Embed", 0), ("LSTM", 1), ("RNN", 1)}


def _drop_other_tops(layer: Message, used: list[int]) -> None:
    if layer["type"] in ("Data", "MemoryData"):
        layer["top"] = layer["top"][: used[-1] + 1]
    param, key = (
        (layer.get("input_param", {}), "shape")
        if layer["type"] == "Input"
        else (layer.get("cos_data_param", {}), "top")
    )
    if len(param.get(key, [])) == len(layer["top"]):
        param[key] = [param[key][index] for index in used]
        layer["top"] = [layer["top"][index] for index in used]


def _input_as_columns(layer: Message) -> Message:
    tops = layer.get("top", [])
    shapes = [shape.get("dim", []) for shape in layer.get("input_param", {}).get("shape", [])]
    shapes = shapes * len(tops) if len(shapes) == 1 else shapes
    if len({tuple(shape[:1]) for shape in shapes}) != 1 or not all(0 < len(s) < 5 for s in shapes):
        raise MonsoonError(
            f'layer "{layer["name"]}": for a DataFrame to feed them, its shapes need the same '
            "first axis, which is the batch, and at most three more"
        )
    columns = [
        {
            "name": top,
            "type": {"=": "FLOAT_ARRAY" if shape[1:] else "FLOAT"},
            "sample_num_axes": len(shape) - 1,
            **dict(zip(("channels", "height", "width"), shape[1:])),
        }
        for top, shape in zip(tops, shapes)
    ]
    param = {"batch_size": shapes[0][0], "top": columns}
    return {"name": layer["name"], "type": "CoSData", "top": tops, "cos_data_param": param}


def _prototxt_path(path: PathLike) -> Path:
    local = on_driver(path)
    if not local:
        raise MonsoonError(f"{path} must be a file on the driver; spark-submit --files sends one")
    return local


def _net_of(entry: Message) -> Net:
    phase = entry["net"]["state"]["phase"]
    layers = entry["net"]["layer"]
    for layer in layers:
        layer.pop("include", None)
        layer.pop("exclude", None)
        if layer["phase"] == phase:
            del layer["phase"]
    return Net(entry["net"].get("name", ""), layers, str(Path(entry["path"]).absolute()))


def read_net(path: PathLike, stages: Sequence[str] = (), level: int | None = None) -> Net:
    """Its TEST phase."""
    rules = [f"--stage={stage}" for stage in stages]
    rules += [] if level is None else [f"--level={level}"]
    outline = json.loads(run_program("outline", f"--model={_prototxt_path(path)}", *rules))
    return _net_of(outline["nets"][0])


@dataclass
class Solver:
    settings: Message  # without the fields that name or choose nets
    train_net: Net
    test_nets: list[Net]

    def drop_tests(self) -> None:
        self.test_nets = []
        self.settings.pop("test_iter", None)
        self.settings.pop("test_interval", None)

    def write(self, folder: Path) -> Path:
        names = [f"staged-net-{index}.prototxt" for index in range(1 + len(self.test_nets))]
        for name, net in zip(names, [self.train_net, *self.test_nets]):
            net.write(folder / name)
        path = folder / "staged-solver.prototxt"
        settings = {**self.settings, "train_net": names[0], "test_net": names[1:]}
        path.write_text(to_text(settings), encoding="utf-8")
        return path


def read_solver(path: PathLike, overrides: Mapping[str, Any]) -> Solver:
    local = _prototxt_path(path)
    changes = [f"--set={name}={_override_text(value)}" for name, value in overrides.items()]
    outline = json.loads(run_program("outline", f"--solver={local}", *changes))
    settings = outline["solver"]
    for name in (*_NET_FIELDS, "train_state", "test_state"):
        settings.pop(name, None)
    settings["snapshot_prefix"] = (
        settings.get("snapshot_prefix", "").rpartition("/")[2] or local.stem
    )
    nets = [_net_of(entry) for entry in outline["nets"]]
    solver = Solver(settings, nets[0], nets[1:])
    if not solver.test_nets:
        solver.drop_tests()
    return solver


def _override_text(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return ",".join(map(_override_text, value))
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)


def read_model_net(path: PathLike, overrides: Mapping[str, Any], solver: Solver) -> Net:
    """The net for a trained model: the first test net, even if the tests are turned off."""
    if solver.test_nets:
        return solver.test_nets[0].copy()
    try:
        tested = read_solver(path, {**overrides, "test_iter": 1, "test_interval": 1})
    except MonsoonError:
        return solver.train_net.copy()  # it has none, or one that only training can feed
    net = tested.test_nets[0]
    return net if net.has_input() else solver.train_net.copy()
