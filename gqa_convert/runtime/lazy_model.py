"""`LazyModel`: transformers' model for a `Checkpoint`, with only the needed weights in memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as checkpointed

from gqa_convert.architectures.calls import ModuleCall, StopForward, main_output, replaced
from gqa_convert.architectures.family import RESTORE_CONFIG
from gqa_convert.architectures.stock import build, find_blocks, quiet
from gqa_convert.checkpoint.tensors import Checkpoint, LazyTensor, is_finite, torch_dtype
from gqa_convert.errors import RefusedError
from gqa_convert.library_internals import WeightLoader
from gqa_convert.runtime.cuda_settings import without_tf32
from gqa_convert.runtime.grouped_attention import use_fused_kernels
from gqa_convert.runtime.hardware import compute_dtype, upload
from gqa_convert.runtime.sliding_window import use_blockwise_windows
from gqa_convert.runtime.unpadded import no_padding

OUTER = -1  # the piece that is not a block: embeddings, final norm and head


@dataclass(frozen=True)
class _Lazy:
    """Read when transformers slices it, as it does a safetensors handle."""

    entry: LazyTensor

    def __getitem__(self, _: object) -> Tensor:
        # Rounded as the writer would, so that what runs is what gets saved.
        return self.entry.load().to(torch_dtype(self.entry.dtype)).contiguous()


class LazyModel:
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype | None = None,
        allow_nonfinite: bool = False,
    ) -> None:
        """Weights that are not finite are refused, unless the model is here to be judged."""
        self._allow_nonfinite = allow_nonfinite
        self.checkpoint = checkpoint
        self.device = device
        self.dtype = dtype or compute_dtype(checkpoint.dtype, device)
        with init_empty_weights(include_buffers=False):
            self.module = build(checkpoint.config, self.dtype)
        use_fused_kernels(self.module, device)
        use_blockwise_windows(self.module)
        if device.type == "cuda":
            _keep_angles_exact(self.module)
        self.path, self.blocks = find_blocks(self.module)
        self._loader = WeightLoader(self.module)
        self._saved: dict[int, list[str]] = defaultdict(list)
        self._own: dict[int, list[str]] = defaultdict(list)
        for name in self.module.state_dict():
            self._own[self._piece(name)].append(name)
        self._names = self._loader.module_names(checkpoint.tensors)
        for name, own in self._names.items():
            self._saved[self._piece(own)].append(name)

    def _piece(self, name: str) -> int:
        inside = name.startswith(f"{self.path}.")
        return int(name.removeprefix(f"{self.path}.").partition(".")[0]) if inside else OUTER

    def load(self, piece: int, device: torch.device | None = None) -> None:
        device = device or self.device
        state = {name: _Lazy(self.checkpoint.tensors[name]) for name in self._saved[piece]}
        with quiet(), self._reduced_to(piece):
            self._loader.load(state, device, self.dtype)
            buffers = list(self.module.named_buffers()) if device.type != "cpu" else []
        if piece == OUTER:
            self._tie()
        for name in self._own[piece]:
            tensor = getattr(*self._owner(name))
            if tensor.is_meta:
                raise RefusedError(f"{name} is missing or has the wrong shape.", RESTORE_CONFIG)
            tensor.requires_grad_(False)
            if (
                not self._allow_nonfinite
                and isinstance(tensor, nn.Parameter)
                and not is_finite(tensor)
            ):
                raise RefusedError(
                    f"The weight {name} is not finite.", "Use a checkpoint without NaN or infinity."
                )
        for name, buffer in buffers:
            if self._piece(name) == piece:
                setattr(*self._owner(name), buffer.to(device))

    @contextmanager
    def _reduced_to(self, piece: int) -> Iterator[None]:
        """The loader walks the whole module, which for every block would take quadratic time."""
        kept = {} if piece == OUTER else {str(piece): self.blocks[piece]}
        self.module.set_submodule(self.path, nn.ModuleDict(kept))
        try:
            yield
        finally:
            self.module.set_submodule(self.path, self.blocks)

    def _tie(self) -> None:
        embedding, head = self.module.get_input_embeddings(), self.module.get_output_embeddings()
        if not self.module.config.tie_word_embeddings:
            return
        if embedding.weight.is_meta:
            embedding.weight = head.weight
        elif head.weight.is_meta or torch.equal(head.weight, embedding.weight):
            head.weight = embedding.weight

    def _owner(self, name: str) -> tuple[nn.Module, str]:
        path, _, leaf = name.rpartition(".")
        return self.module.get_submodule(path), leaf

    def weights(self, piece: int) -> Iterator[tuple[str, nn.Parameter]]:
        for name in self._own[piece]:
            if isinstance(weight := getattr(*self._owner(name)), nn.Parameter):
                yield name, weight

    def release(self, piece: int) -> None:
        for name, weight in self.weights(piece):
            setattr(*self._owner(name), nn.Parameter(weight.to("meta"), requires_grad=False))

    def under_saved_names(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Some of the module's weights, named and split as in the checkpoint."""
        every = self.module.named_parameters(remove_duplicate=False)
        first = {weight: name for name, weight in self.module.named_parameters()}
        tied = {name: weights[first[weight]] for name, weight in every if first[weight] in weights}
        if any(name != own for name, own in self._names.items()):
            tied |= self._loader.as_saved(tied)
        return {name: tensor for name, tensor in tied.items() if name in self.checkpoint.tensors}

    @contextmanager
    def loaded(self, piece: int) -> Iterator[None]:
        try:
            self.load(piece)
            yield
        finally:
            self.release(piece)

    def inputs(self, tokens: Tensor, positions: Tensor | None) -> dict[str, Any]:
        inputs: dict[str, Any] = {
            "input_ids": upload(tokens.long(), self.device),
            "attention_mask": no_padding(len(tokens), tokens.shape[1], self.device),
            "use_cache": False,
        }
        if positions is not None:
            inputs["position_ids"] = upload(positions, self.device)
        return inputs

    def enter(self, tokens: Tensor, positions: Tensor | None) -> tuple[Tensor, list[ModuleCall]]:
        """The first block's input, and every block's other arguments. Needs the outer piece."""
        seen: list[tuple[Tensor, ModuleCall]] = []

        def record(hidden: Tensor, call: ModuleCall) -> Tensor:
            seen.append((hidden, call))
            if len(seen) == len(self.blocks):
                raise StopForward
            return hidden

        with suppress(StopForward), self._bypassed(record):
            self.module(**self.inputs(tokens, positions))
        return seen[0][0], [call for _, call in seen]

    def logits(self, hidden: Tensor) -> Tensor:
        """From (N, D) outputs of the last block, with the model's own norm, scale and cap."""
        rows = hidden.to(self.device)[:, None]
        return self._finish(rows, (rows, None) if self._blocks_return_tuples else rows)

    def _finish(self, rows: Tensor, block_output: Any) -> Tensor:
        width = self.module.get_input_embeddings().embedding_dim
        with self._bypassed(lambda *_: block_output), ExitStack() as stack:
            if self.dtype == torch.float16:
                head = self.module.get_output_embeddings()
                stack.enter_context(replaced(head, partial(_in_fp32, head)))
            blank = rows.new_zeros(len(rows), 1, width)
            mask = no_padding(len(rows), 1, self.device)
            output = self.module(inputs_embeds=blank, attention_mask=mask, use_cache=False)
        logits: Tensor = output.logits.squeeze(1)
        return logits

    @cached_property
    def _blocks_return_tuples(self) -> bool:
        """True of a few older classes. Any other fails when its final norm is given a tuple."""
        row = torch.zeros(
            1, 1, self.module.config.hidden_size, dtype=self.dtype, device=self.device
        )
        try:
            self._finish(row, (row, None))
        except AttributeError, TypeError:
            return False
        return True

    def final_hidden(
        self, tokens: Tensor, positions: Tensor | None, recompute: bool = False
    ) -> Tensor:
        """The last block's output, from a whole model. `recompute` trades time for memory."""
        found: list[Tensor] = []

        def stop(_module: nn.Module, _args: object, output: Any) -> None:
            found.append(main_output(output))
            raise StopForward

        with (
            suppress(StopForward),
            self.blocks[-1].register_forward_hook(stop),
            ExitStack() as stack,
        ):
            # transformers' own switch for this needs training mode, and so turns dropout on.
            for block in self.blocks if recompute else ():
                stack.enter_context(replaced(block, partial(_recomputed, block.forward)))
            self.module(**self.inputs(tokens, positions))
        return found.pop()

    @contextmanager
    def _bypassed(self, answer: Callable[[Tensor, ModuleCall], Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for block in self.blocks:
                stack.enter_context(replaced(block, answer))
            yield


def _keep_angles_exact(model: nn.Module) -> None:
    """Some classes make RoPE's angles by a matmul, in which TF32 would round the positions."""
    for module in model.modules():
        if any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False)):
            vars(module)["forward"] = without_tf32()(module.forward)


def _in_fp32(head: nn.Linear, hidden: Tensor, _: ModuleCall) -> Tensor:
    """Some models add a thousand to every logit, and fp16 would round those to whole numbers."""
    bias = None if head.bias is None else head.bias.float()
    with torch.autocast(hidden.device.type, enabled=False):
        return nn.functional.linear(hidden.float(), head.weight.float(), bias)


def _recomputed(forward: Callable[..., Any], hidden: Tensor, call: ModuleCall) -> Any:
    return checkpointed(partial(forward, **call.kwargs), hidden, *call.args, use_reentrant=False)
