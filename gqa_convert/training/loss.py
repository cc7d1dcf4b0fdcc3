"""The loss of a student, against its teacher or the next token."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from gqa_convert.evaluation.scores import chunk_rows
from gqa_convert.runtime.activations import Batch
from gqa_convert.runtime.cpu_attention import attention_by_products
from gqa_convert.runtime.hardware import upload
from gqa_convert.runtime.lazy_model import OUTER, LazyModel
from gqa_convert.training.models import StudentTeacher
from gqa_convert.training.state_matching import StateMatching, watching
from gqa_convert.training.token_clipping import clipping_tokens


class TrainingLoss(nn.Module):
    """The loss of one batch. It never holds more than one chunk of logits."""

    def __init__(
        self,
        models: StudentTeacher,
        recompute_above: int,
        clipped: Sequence[nn.Module] = (),
        matches_states: bool = False,
    ) -> None:
        super().__init__()
        self._student = models.student
        self._teacher = models.teacher
        self._clipped = tuple(clipped)
        self._recompute_above = recompute_above
        self._matches_states = matches_states

    def forward(self, batch: Batch, scale: float) -> tuple[Tensor, Tensor]:
        """Returns a scalar with the gradient of `scale` times the summed loss, and that sum.

        The sum leaves out the loss on hidden states.
        """
        if batch.mask is not None and not batch.scored:
            # Data parallelism still needs a gradient for every weight, and two tokens give one.
            surrogate, loss = self.forward(Batch(batch.tokens[:1, :2]), 0.0)
            return surrogate, torch.zeros_like(loss)
        matching = StateMatching()
        with torch.no_grad(), self._watching(self._teacher, matching.keep):
            wanted = (
                _predicting(self._teacher, batch, False)
                if self._teacher
                else _scored(batch.tokens[:, 1:], batch)
            )
        with clipping_tokens(self._clipped), self._watching(self._student, matching.compare):
            hidden = _predicting(self._student, batch, batch.tokens.numel() > self._recompute_above)
        total, rows = torch.zeros((), device=self._student.device), chunk_rows(self._student)
        # Looked up for each batch, since FSDP puts gathered weights in the place of its shards.
        weights = list({one: None for _, one in self._student.weights(OUTER) if one.requires_grad})
        inner: list[Tensor] = []
        outer: dict[Tensor, Tensor] = {}
        for part, target in zip(hidden.detach().split(rows), wanted.split(rows), strict=True):
            loss, (first, *rest) = self._chunk(part.requires_grad_(), target, weights)
            inner.append(first)
            for weight, gradient in zip(weights, rest, strict=True):
                if gradient is not None:
                    outer[weight] = outer[weight].add_(gradient) if weight in outer else gradient
            total += loss
        # One backward pass through this applies every chunk's gradient, as data parallelism needs.
        pairs = [(hidden, torch.cat(inner)), *outer.items()]
        terms = [(one.float() * gradient).sum().to(total.device) for one, gradient in pairs]
        terms += [one.to(total.device) for one in matching.surrogates]
        return torch.stack(terms).sum() * scale, total

    def _watching(
        self, network: LazyModel | None, take: Callable[[Tensor], None]
    ) -> AbstractContextManager[None]:
        return watching(network.blocks, take) if network and self._matches_states else nullcontext()

    def _chunk(
        self, hidden: Tensor, target: Tensor, weights: Sequence[Tensor]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        logits = self._student.logits(hidden)
        # Taken now, or autograd would go through a zeroed copy once the logits are overwritten.
        edge = torch.autograd.graph.get_gradient_edge(logits)
        loss, grad_logits = self._loss(logits, target)
        return loss, torch.autograd.grad(
            [edge], [hidden, *weights], [grad_logits.to(logits.dtype)], allow_unused=True
        )

    @torch.no_grad()
    def _loss(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss and its gradient, which autograd would take twice the passes to find."""
        if self._teacher is None:
            ours, wanted = _log_probabilities(logits), upload(target, logits.device)[:, None]
            loss = -ours.gather(1, wanted).sum()
            return loss, ours.exp_().scatter_add_(1, wanted, -torch.ones_like(ours[:, :1]))
        teacher_output = self._teacher.logits(target)
        # Embedding tables are often padded to different sizes.
        width = min(logits.shape[1], teacher_output.shape[1])
        ours, theirs = (
            _log_probabilities(logits[:, :width]),
            _log_probabilities(teacher_output[:, :width]),
        )
        probabilities = theirs.exp()
        loss = theirs.sub_(ours).mul_(probabilities).sum()
        grad_logits = ours.exp_().sub_(probabilities)
        padding = logits.shape[1] - width
        return loss, nn.functional.pad(grad_logits, (0, padding)) if padding else grad_logits


def _log_probabilities(logits: Tensor) -> Tensor:
    """In place where it can be: fresh memory of this size costs more than the arithmetic."""
    wide = logits.detach().float().contiguous()
    return torch.log_softmax(wide, -1, out=wide)


def _predicting(network: LazyModel, batch: Batch, recompute: bool) -> Tensor:
    # The backward pass recomputes with torch's own attention, and both passes must be the same.
    with nullcontext() if recompute else attention_by_products(network.device, network.dtype):
        hidden = network.final_hidden(batch.tokens, batch.positions, recompute)
    return _scored(hidden[:, :-1], batch)


def _scored(values: Tensor, batch: Batch) -> Tensor:
    """Of (B, T - 1, ...) values, the rows whose predictions count."""
    rows = values.flatten(0, 1)
    if batch.mask is None:
        return rows
    # Indices that are found on the CPU do not make a GPU wait.
    return rows[upload(batch.mask[:, 1:].flatten().nonzero()[:, 0], rows.device)]
