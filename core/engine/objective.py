"""A batch to its loss and metrics, by the config's conventions."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from ..protocol.events import STEP_COLUMNS
from ..stepping.failure import TrainingError

_STEP_ADVICE = "write a function `fn(model, batch)` that returns the loss, and name it as `step: file.py:fn`."


class Objective(nn.Module):
    """DDP, FSDP and torch.compile wrap this, so the model keeps its own attributes and state dict keys."""

    def __init__(
        self, model: nn.Module, loss: Callable[..., Any] | None = None, step: Callable[..., Any] | None = None
    ) -> None:
        super().__init__()
        self.model, self.loss, self.step = model, loss, step

    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Float32 scalars, `loss` first."""
        result = self._call(batch)
        loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TrainingError(self._not_a_loss(result if loss is None else loss))
        scalars = {"loss": (loss.reshape(()) if loss.dim() else loss).float()}
        for key, value in result.items() if isinstance(result, Mapping) else ():
            name = f"step_{key}" if key in (*STEP_COLUMNS, "step", "mode") else str(key)
            if key != "loss" and isinstance(value, Tensor) and value.shape in ((), (1,)):
                scalars[name] = value.detach().reshape(()).to(loss.device, torch.float32)
            elif isinstance(value, Real):
                scalars[name] = torch.full((), float(value), dtype=torch.float32, device=loss.device)
        return scalars

    def weights(self) -> dict[str, dict[str, Any]]:
        """The state dicts of the model and of the loss."""
        loss = self.loss.state_dict() if isinstance(self.loss, nn.Module) else {}
        return {"model": self.model.state_dict(), "loss": loss}

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        self.model.load_state_dict(weights["model"])
        if isinstance(self.loss, nn.Module):
            self.loss.load_state_dict(weights["loss"])

    def _call(self, batch: Any) -> Any:
        if self.step is not None:
            return self.step(self.model, batch)
        if self.loss is None:
            return self._model_on(batch)
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise TrainingError(
                f"With `loss`, a batch must be (inputs..., target), not a {type(batch).__name__}. "
                "Leave `loss` out and return it from the model, or write a `step` function."
            )
        *inputs, target = batch
        output = self.model(*inputs)
        try:
            return self.loss(output, target)
        except (AttributeError, TypeError) as error:
            if isinstance(output, Tensor):
                raise
            raise TrainingError(
                f"The model returns {_kind(output)}, and `loss` failed on it ({error}). In place of `loss`, "
                + _STEP_ADVICE
            ) from error

    def _model_on(self, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            return self.model(**batch)
        return self.model(*batch) if isinstance(batch, tuple | list) else self.model(batch)

    def _not_a_loss(self, value: object) -> str:
        source = "`step`" if self.step is not None else "`loss`" if self.loss is not None else "The model"
        fix = ""
        if source == "The model" and isinstance(value, Tensor):
            fix = " Add `loss:` to the config, or reduce it with .mean()."
        elif source != "`step`" and not isinstance(value, Tensor):
            fix = f" To pick the loss out, {_STEP_ADVICE}"
        wanted = "as a one-element tensor or under the key `loss`"
        return f"{source} must give the loss, {wanted}, not {_kind(value)}.{fix}"


def _kind(value: object) -> str:
    return (
        f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    )
