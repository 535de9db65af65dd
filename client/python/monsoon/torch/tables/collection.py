"""All of a model's embedding layers in one trip to the servers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...errors import UsageError, WrongTypeError
from ..embedding import EmbeddingBag, Finish, TableModule
from . import jagged
from .lookahead import Forecast
from .lookup import Feature, Prefetches, look_up, uncompiled


class EmbeddingCollection(torch.nn.Module):
    """Looks up and pools many features with one request to each server.

    layers: Embedding and EmbeddingBag layers by name. Those of torch.nn may be among them, and
        are ordinary weights. `collection[name]` gives a layer.
    features: the name of each feature's layer, where features share one. By default, each layer
        has one feature of its own name.
    looks_ahead: under `prepare` in a job, read the loader one batch ahead and fetch its rows.

    It is called with a dict that has each feature's ids, or a tuple of its layer's arguments, and
    returns a dict of their results. For TorchRec's KeyedJaggedTensor it returns a KeyedTensor.
    """

    def __init__(
        self,
        layers: Mapping[str, torch.nn.Module],
        features: Mapping[str, str] | None = None,
        *,
        looks_ahead: bool = True,
    ) -> None:
        super().__init__()
        self._features = dict({name: name for name in layers} if features is None else features)
        self._prefetches = Prefetches()
        self._forecast = Forecast() if looks_ahead else None
        self._is_weighted = True  # by the weights that a KeyedJaggedTensor has
        self._configs: list[Any] = []
        for name, layer in layers.items():
            if not isinstance(layer, (torch.nn.Embedding, torch.nn.EmbeddingBag)):
                kind = type(layer).__name__
                raise WrongTypeError(f'"{name}" is a {kind}, not an Embedding or EmbeddingBag')
            self.add_module(name, layer)
        for feature, name in self._features.items():
            if name not in layers:
                raise UsageError(f'the feature "{feature}" names "{name}", which is no layer')

    @classmethod
    def from_torchrec(cls, collection: Any, **options: Any) -> EmbeddingCollection:
        """Takes the place of TorchRec's EmbeddingBagCollection. The rows of one on the meta device
        begin as its configs say, and any other's are copied. The options are EmbeddingBag's."""
        layers, features = {}, dict[str, str]()
        for config in collection.embedding_bag_configs():
            mode = config.pooling.name.lower()
            layer = EmbeddingBag(config.num_embeddings, config.embedding_dim, mode=mode, **options)
            theirs = collection.embedding_bags[config.name].weight
            if not theirs.is_meta:
                layer.weight.assign(theirs)
            elif "initializer" not in options and "initial_scale" not in options:
                with torch.no_grad():
                    config.init_fn(layer.weight)
            layers[config.name] = layer
            for feature in config.feature_names or [config.name]:
                if features.setdefault(feature, config.name) != config.name:
                    raise UsageError(f'two tables have the feature "{feature}": rename it in one')
        made = cls(layers, features)
        made._is_weighted = collection.is_weighted()
        made._configs = list(collection.embedding_bag_configs())
        return made

    def embedding_bag_configs(self) -> list[Any]:
        """Those that `from_torchrec` found. TorchRec's models ask for them."""
        return self._configs

    def __getitem__(self, name: str) -> torch.nn.Module:
        layer: torch.nn.Module = self._modules[name]
        return layer

    def _layer_of(self, feature: str) -> torch.nn.Module:
        if feature not in self._features:
            known = ", ".join(self._features)
            raise UsageError(f"the collection has no feature {feature!r}; it has {known}")
        return self[self._features[feature]]

    def _plan(self, inputs: Any) -> dict[str, tuple[Feature, Finish] | torch.Tensor]:
        """For each feature, how to look it up, or an ordinary layer's result."""
        if jagged.is_keyed(inputs):
            return self._plan_jagged(jagged.split(inputs, self._is_weighted))
        if not isinstance(inputs, Mapping):
            raise WrongTypeError(
                "a collection takes a dict of features or a KeyedJaggedTensor, not "
                + type(inputs).__name__
            )
        plans = {}
        for feature, given in inputs.items():
            layer = self._layer_of(feature)
            arguments = given if isinstance(given, (tuple, list)) else (given,)
            is_table = isinstance(layer, TableModule)
            plans[feature] = layer._plan(*arguments) if is_table else layer(*arguments)
        return plans

    def _plan_jagged(
        self, given: Mapping[str, Any]
    ) -> dict[str, tuple[Feature, Finish] | torch.Tensor]:
        plans: dict[str, tuple[Feature, Finish] | torch.Tensor] = {}
        for feature, name in self._features.items():
            layer = self[name]
            if feature not in given:
                raise UsageError(f'the KeyedJaggedTensor has no feature "{feature}"')
            ids, lengths, weights = given[feature]
            if isinstance(layer, EmbeddingBag):
                plans[feature] = layer._plan_bags(ids, lengths, weights)
            elif isinstance(layer, torch.nn.EmbeddingBag):
                offsets = np.cumsum([0, *lengths])[: len(lengths) + layer.include_last_offset]
                arguments = (torch.from_numpy(x).to(layer.weight.device) for x in (ids, offsets))
                plans[feature] = layer(*arguments, weights)
            else:
                raise UsageError(
                    f'a KeyedJaggedTensor has bags, so "{name}" must be an EmbeddingBag'
                )
        return plans

    def prefetch(self, inputs: Any) -> None:
        """Begins to fetch the rows for a later call with the same ids, as a layer's does."""
        with torch.no_grad():
            plans = self._plan(inputs).values()
        self._prefetches.add([each[0] for each in plans if isinstance(each, tuple)])

    @uncompiled
    def forward(self, inputs: Any) -> Any:
        plans = self._plan(inputs)
        features = [each[0] for each in plans.values() if isinstance(each, tuple)]
        request = self._prefetches.take(features)
        if self._forecast and features and torch.is_grad_enabled():
            self._forecast.notice(features, was_prefetched=request is not None)
        rows = iter(look_up(features, request))
        results = {
            name: each[1](next(rows)) if isinstance(each, tuple) else each
            for name, each in plans.items()
        }
        return results if isinstance(inputs, Mapping) else jagged.join(results)
