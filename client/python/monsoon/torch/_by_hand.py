"""For a script that has no optimizer, and changes its weights by hand after each backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


class ByHand(torch.optim.Optimizer):
    """Its step does nothing but tell the job that the script has taken one. That is taken to be so
    when the script next runs the model, asks for a batch, waits at a barrier or exits."""

    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        found = {each: None for module in modules for each in module.parameters()}
        super().__init__([each for each in found if each.requires_grad], {})
        self._roots, self._is_due = {id(each) for each in modules}, False
        for each in self.param_groups[0]["params"]:
            each.register_post_accumulate_grad_hook(self._notice_gradient)
        # On all modules, since a hook on the model would go into the script's copies of it.
        torch.nn.modules.module.register_module_forward_pre_hook(self._before_forward)

    def _notice_gradient(self, _: torch.Tensor) -> None:
        self._is_due = True

    def _before_forward(self, module: torch.nn.Module, _: object) -> None:
        # Checkpointing runs modules again within the backward pass.
        if self._is_due and id(module) in self._roots and torch._C._current_graph_task_id() < 0:
            self.step_if_due()

    def step_if_due(self) -> None:
        if self._is_due:
            self._is_due = False
            self.step()

    def step(self, closure: Any = None) -> None:
        pass
