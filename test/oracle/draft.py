"""A random net under construction, and the prototxt that it stands for."""

import math
import random
from dataclasses import dataclass, field
from typing import Any

Shape = tuple[int, ...]
Fields = dict[str, Any]


class Enum(str):
    """A value that prototxt writes without quotes."""


def render(fields: Fields) -> str:
    """A list is a repeated field, and None is left out."""
    parts = []
    for name, given in fields.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, dict):
                parts.append(f"{name} {{ {render(value)} }}")
            elif isinstance(value, bool):
                parts.append(f"{name}: {str(value).lower()}")
            elif type(value) is str:
                parts.append(f'{name}: "{value}"')
            elif value is not None:
                parts.append(f"{name}: {value}")
    return " ".join(parts)


@dataclass
class Blob:
    name: str
    shape: Shape = ()
    is_read: bool = False
    # Caffe's backward pass often needs a layer's top, and goes wrong if that was overwritten.
    may_overwrite: bool = False
    # Later layers may read it. Labels and the tops of layers without a backward pass are not.
    is_open: bool = True


@dataclass
class Draft:
    random: random.Random
    layers: list[Fields] = field(default_factory=list)
    blobs: dict[str, Blob] = field(default_factory=dict)
    # For each HDF5 data set: its batch's shape, its range, and whether its values are whole.
    sources: dict[str, tuple[Shape, float, float, bool]] = field(default_factory=dict)

    def text(self) -> str:
        return "".join(f"layer {{ {render(layer)} }}\n" for layer in self.layers)

    def types(self) -> set[str]:
        return {str(layer["type"]) for layer in self.layers}

    def overwrites_gradient(self, layer: Fields) -> bool:
        """Whether Caffe fails to add up its parameter's gradients, over batches or sharers."""
        if layer["type"] != "Scale":
            return layer["type"] == "Parameter"
        axis = layer["scale_param"].get("axis", 1)
        return math.prod(self.blobs[layer["bottom"][0]].shape[:axis]) == 1

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def one_of(self, *values: object) -> object:
        return self.random.choice(values)

    def enum(self, *names: str) -> Enum | None:
        """One of the names, or the default."""
        return self.random.choice([None, *map(Enum, names)])

    def flag(self) -> bool | None:
        return self.random.choice([None, True, False])

    def number(self, low: float, high: float) -> float | None:
        return round(self.random.uniform(low, high), 2) if self.chance(0.7) else None

    def axis(self, blob: Blob) -> tuple[int, int]:
        """An axis, and a way to write it."""
        axis = self.random.randrange(max(len(blob.shape), 1))
        return axis, axis - len(blob.shape) if self.chance(0.3) else axis

    def shape(self, rank: int) -> Shape:
        most = {3: 6, 4: 7, 5: 4}.get(rank, 9)
        sizes = [self.random.randint(1, 3), self.random.choice([1, 2, 3, 4, 6, 9])]
        return tuple(sizes + [self.random.randint(1, most) for _ in range(rank - 2)])[:rank]

    def add(
        self,
        kind: str,
        bottoms: list[Blob],
        tops: int = 1,
        in_place: bool = False,
        may_overwrite: bool = False,
        is_open: bool = True,
        **fields: object,
    ) -> list[Blob]:
        """`in_place` is a wish, mostly granted where Caffe would get it right."""
        name = f"{kind.lower()}{len(self.layers)}"
        names = [name + (f"_{i}" if i else "") for i in range(tops)]
        if in_place and bottoms[0].may_overwrite and not bottoms[0].is_read and self.chance(0.7):
            names[0] = bottoms[0].name
        for bottom in bottoms:
            bottom.is_read = True
        made = [Blob(top, may_overwrite=may_overwrite, is_open=is_open) for top in names]
        self.blobs.update((blob.name, blob) for blob in made)
        bottom_names = [bottom.name for bottom in bottoms]
        self.layers.append(dict(name=name, type=kind, bottom=bottom_names, top=names, **fields))
        return made

    def source(self, shape: Shape, low: float = -1, high: float = 1, whole: bool = False) -> Blob:
        if not shape:
            blob = self.add("Parameter", [], parameter_param={"shape": {}})[0]
        else:
            name = f"hdf5data{len(self.layers)}"
            settings = {"source": f"{name}.txt", "batch_size": shape[0]}
            blob = self.add("HDF5Data", [], is_open=not whole, hdf5_data_param=settings)[0]
            self.sources[name] = (shape, low, high, whole)
        blob.shape = shape
        return blob

    def variable(self, shape: Shape) -> Blob:
        """A new blob with parameters behind it, so that its gradient shows in an update."""
        settings = {"axis": 0, "num_axes": -1}
        blob = self.add("Bias", [self.source(shape)], may_overwrite=True, bias_param=settings)[0]
        blob.shape = shape
        return blob

    def open_blobs(self) -> list[Blob]:
        return [blob for blob in self.blobs.values() if blob.is_open]

    def pick(self, *ranks: int) -> Blob:
        """Usually the newest blob that fits, which makes chains; else any, which makes fan-out."""
        fitting = [b for b in self.open_blobs() if not ranks or len(b.shape) in ranks]
        if not fitting:
            return self.variable(self.shape(self.random.choice(ranks or (2, 3, 4, 4, 4, 5))))
        return fitting[-1] if self.chance(0.6) else self.random.choice(fitting)

    def shaped(self, shape: Shape) -> Blob:
        fitting = [blob for blob in self.open_blobs() if blob.shape == shape]
        return self.random.choice(fitting) if fitting and self.chance(0.7) else self.variable(shape)
