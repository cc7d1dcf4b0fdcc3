"""One real block with its attention exchanged: the `LayerObjective` that the fit is handed."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from gqa_convert.architectures.calls import ModuleCall, StopForward, main_output, replaced
from gqa_convert.architectures.spec import ModelSpec
from gqa_convert.architectures.translate import pack, unpack
from gqa_convert.data.calibration import CalibrationSet
from gqa_convert.runtime.activations import ActivationCache, ActivationStore
from gqa_convert.solver.attention import Attention

# A token's error counts relative to its norm, but no norm counts as more than this many times
# the usual one: the sink's norm is huge, and errors in forming it still spoil every later token.
_NORM_CAP = 2.0
# Much of the drift is noise that few tokens cannot tell from signal, so only a share is repaired:
# half of it at this many tokens for each hidden dimension.
_TOKENS_FOR_HALF = 8


@dataclass(frozen=True)
class DecoderBlock:
    """A loaded block of the source, and its arguments for each batch."""

    module: nn.Module
    calls: Sequence[ModuleCall]
    spec: ModelSpec

    @property
    def attention(self) -> nn.Module:
        return self.module.get_submodule(self.spec.family.attention)

    @property
    def parallel(self) -> bool:
        return self.spec.attention.join == "parallel"

    def joined(self, output: Tensor) -> Tensor:
        """What the residual receives for this output of the attention module."""
        spec = self.spec.attention
        if spec.join == "normed":
            normed: Tensor = self.module.get_submodule(self.spec.family.output_norm)(output)
            return normed
        return output * spec.multiplier if spec.join == "scaled" else output

    def with_output(self, hidden: Tensor, batch: int, output: Tensor) -> Tensor:
        with replaced(self.attention, lambda *_: (output, None)):
            return self.calls[batch](self.module, hidden)

    def attention_call(self, hidden: Tensor, batch: int) -> tuple[Tensor, ModuleCall]:
        seen = []

        def record(inputs: Tensor, call: ModuleCall) -> None:
            seen.append((inputs, call))
            raise StopForward

        with suppress(StopForward), replaced(self.attention, record):
            self.calls[batch](self.module, hidden)
        return seen[0]

    def step(self, hidden: Tensor, batch: int) -> tuple[Tensor, Tensor, Tensor]:
        """The attention's output, the residual that it is added to, and the block's output."""
        inputs, call = self.attention_call(hidden, batch)
        output = call(self.attention, inputs)
        after = self.with_output(hidden, batch, output)
        return output, after - output if self.parallel else hidden, after


class BlockReconstruction:
    """Aims a student's attention at the source's output, and at the drift so far."""

    def __init__(
        self,
        block: DecoderBlock,
        student_attention: nn.Module,
        student_calls: Sequence[ModuleCall],
        hidden: ActivationCache,
        store: ActivationStore,
        calibration: CalibrationSet,
        stored: torch.dtype,
        onward: int,
    ) -> None:
        """`student_attention` is the attention module at the target's shape, with no weights.

        `stored` is the type that the fitted weights will be saved in, and the first `onward`
        batches go on to the next block.
        """
        self._stored, self._onward = stored, onward
        self._block, self._student_block = block, replace(block, calls=student_calls)
        self._student_attention = student_attention
        self._hidden, self._batches = hidden, calibration.batches
        self.held_out = calibration.held_out
        self.learn = sorted(set(range(len(block.calls))) - set(self.held_out))
        # The smallest budgets hold out their only window of text.
        self.natural = [one for one in self.learn if one in calibration.natural] or self.learn
        self.probed = calibration.probed or self.learn
        tokens = sum(calibration.batches[batch].tokens.numel() for batch in self.learn)
        self._repaired = tokens / (tokens + _TOKENS_FOR_HALF * block.spec.hidden)
        self._calls: dict[int, ModuleCall] = {}
        self._student_calls: dict[int, ModuleCall] = {}
        self._weights: dict[int, Tensor] = {}
        self._inputs, self._targets, self._outputs, self._heads = (
            ActivationCache(store) for _ in range(4)
        )
        # The refit's last attention, as given and as it will be saved. `_heads` are its outputs.
        self._refitted: tuple[Attention, Attention] | None = None

    def observe(self, batch: int, source: tuple[Tensor, Tensor] | None) -> None:
        """`source` is the source's attention output and residual. None uses the student's."""
        block, residual = self._block, self._hidden[batch]
        inputs, self._calls[batch] = block.attention_call(residual, batch)
        self._student_calls[batch] = self._student_block.attention_call(residual, batch)[1]
        if block.parallel:
            # The MLP does not depend on the attention, so it runs now and only once.
            residual = self._hidden[batch] = block.with_output(
                residual, batch, torch.zeros_like(residual)
            )
        output, wanted = source or (self._calls[batch](block.attention, inputs), residual)
        added = block.joined(output).float()
        norms = (added + wanted).norm(dim=-1, keepdim=True) + 1e-12
        usual = norms[:, 1:].median()
        drift = wanted.float() - residual
        # Attention cannot repair a drift larger than a whole token, and should not try.
        drift *= self._repaired * (usual / drift.norm(dim=-1, keepdim=True)).clamp_max(1)
        self._inputs[batch], self._targets[batch] = inputs, drift.add_(added).to(inputs.dtype)
        self._weights[batch] = 1 / norms.clamp_max(_NORM_CAP * usual)
        if block.spec.attention.join == "normed":
            self._outputs[batch] = output

    def inputs(self, batch: int) -> Tensor:
        return self._inputs[batch]

    def positions(self, batch: int) -> Tensor:
        tokens, positions = self._batches[batch].tokens, self._batches[batch].positions
        return torch.arange(tokens.shape[1])[None] if positions is None else positions

    def target(self, batch: int) -> Tensor:
        return self._targets[batch]

    def weights(self, batch: int) -> Tensor:
        return self._weights[batch]

    def _is_source(self, attention: Attention) -> bool:
        return attention.spec == self._block.spec.attention

    def _module(self, attention: Attention) -> nn.Module:
        return self._block.attention if self._is_source(attention) else self._student_attention

    def output(self, attention: Attention, inputs: Tensor, batch: int) -> Tensor:
        own, spec = self._block.attention, self._block.spec
        slots = spec.slots()
        shared = {
            n: one for n, one in (*own.named_parameters(), *own.named_buffers()) if n not in slots
        }
        calls = self._calls if self._is_source(attention) else self._student_calls
        call, weights = calls[batch], shared | pack(attention, spec)
        return main_output(
            functional_call(self._module(attention), weights, (inputs, *call.args), call.kwargs)
        )

    def run(self, attention: Attention, inputs: Tensor, batch: int) -> Tensor:
        return self._block.joined(self.output(attention, inputs, batch))

    def _tapped(self, attention: Attention, batch: int) -> tuple[Tensor, Tensor]:
        """The input of the output projection, and the module's output."""
        projection = self._module(attention).get_submodule(self._block.spec.family.output)
        heads: list[Tensor] = []
        with projection.register_forward_pre_hook(lambda _, args: heads.append(args[0])):
            output = self.output(attention, self.inputs(batch), batch)
        return heads[0].detach(), output

    def _as_saved(self, attention: Attention) -> Attention:
        """In one layout too, so that a resumed run rounds exactly as the first would have."""
        like = self.inputs(0)
        return attention.map(
            lambda part: part.to(self._stored).to(like.device, like.dtype, copy=True).contiguous()
        )

    def head_outputs(self, attention: Attention, batch: int) -> tuple[Tensor, Tensor]:
        if self._refitted is None or self._refitted[0] is not attention:
            self._refitted = attention, self._as_saved(attention)
            self._heads.clear()
        heads, output = self._tapped(self._refitted[1], batch)
        if batch < self._onward:
            self._heads[batch] = heads
        spec = self._block.spec.attention
        # Regression cannot see through a norm, so there it aims at the source's own output.
        wanted = (
            self._outputs[batch] if spec.join == "normed" else self.target(batch) / spec.multiplier
        )
        return heads, wanted.float() - output

    def vjp(self, attention: Attention, batch: int, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        spec, leaves = self._block.spec, list[Tensor]()
        name = spec.family.fused or "k_proj"

        def tap(_module: nn.Module, _args: Any, output: Tensor) -> Tensor:
            leaves.append(output.detach().requires_grad_())
            return leaves[0].clone()  # clipping works in place

        with (
            torch.enable_grad(),
            self._module(attention).get_submodule(name).register_forward_hook(tap),
        ):
            heads, output = self._tapped(attention, batch)
            [gradient] = torch.autograd.grad(
                self._block.joined(output), leaves, cotangent.to(output.dtype)
            )
        # A gradient has the rows of its projection's weight, so it comes apart the same way.
        keys = unpack({f"{name}.weight": gradient.flatten(0, 1).T}, spec)["k"]
        keys = keys.unflatten(2, gradient.shape[:2]).permute(2, 0, 3, 1)
        return keys, heads.unflatten(2, (spec.heads, -1)).transpose(1, 2)

    def advance(self, attention: Attention) -> Iterator[int]:
        """Move the student's hidden states past this block, yielding each batch that has."""
        block, attention = self._block, self._as_saved(attention)
        before_output = attention.parts.keys() - {"o", "o_bias"}
        if self._refitted and not all(
            torch.equal(attention[name], self._refitted[1][name]) for name in before_output
        ):
            self._heads.clear()
        weight, bias = attention["o"].flatten(0, 1).T, attention.parts.get("o_bias")
        ends_in_projection = False
        for batch in range(self._onward):
            if ends_in_projection and batch in self._heads:
                output = nn.functional.linear(self._heads.pop(batch), weight, bias)
            else:
                heads, output = self._tapped(attention, batch)
                if not batch:  # an unlisted family may do more, or round in another order
                    projected = nn.functional.linear(heads, weight, bias)
                    ends_in_projection = torch.equal(projected, output)
            hidden = self._hidden[batch]
            self._hidden[batch] = (
                hidden + output if block.parallel else block.with_output(hidden, batch, output)
            )
            yield batch

    def close(self) -> None:
        for cache in (self._inputs, self._targets, self._outputs, self._heads):
            cache.clear()
