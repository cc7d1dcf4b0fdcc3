"""Text sampled from a model itself: seeded, and cached by model and settings."""

import random
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from gqa_convert import progress
from gqa_convert.architectures.model import Model
from gqa_convert.checkpoint.cache import cache_folder
from gqa_convert.checkpoint.documents import digest
from gqa_convert.checkpoint.tensors import held
from gqa_convert.checkpoint.writer import write_file
from gqa_convert.data import prompts as builtin
from gqa_convert.data.tokenizer import Tokenizer
from gqa_convert.runtime.decoding import continue_prompts, pack_linear_layers
from gqa_convert.runtime.hardware import compute_dtype, free_memory, release_memory, require_memory
from gqa_convert.runtime.lazy_model import LazyModel
from gqa_convert.runtime.placement import whole

# Long enough for names and phrases to return. Longer rows cost more, as they make smaller batches
# and a larger cache.
ROW = 256
_MOST_ROWS = {"cpu": 80, "cuda": 1024}
_FEWEST_ROWS = 8
_CHAT_EVERY = 3


class ModelSamples:
    """Separate sets of rows: `head` is held out; `body` and any others are learned from."""

    def __init__(self, model: Model, tokenizer: Tokenizer, seed: int, device: torch.device) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._seed = seed
        self._device = device
        self._length = min(ROW, model.spec.positions)
        key = digest(model.source.stamp, seed, self._length, builtin.PLAIN, builtin.QUESTIONS)
        self._file = cache_folder() / "samples" / f"{key}.safetensors"
        self._rows: dict[str, Tensor] = defaultdict(
            lambda: torch.empty(0, self._length, dtype=torch.int32)
        )
        with suppress(OSError, SafetensorError):
            self._rows |= {name: rows.clone() for name, rows in load_file(self._file).items()}
        self._itemsize = compute_dtype(model.checkpoint.dtype, device).itemsize

    def _missing(self, **counts: int) -> list[tuple[str, int]]:
        return [
            (part, index)
            for part, count in counts.items()
            for index in range(len(self._rows[part]), -(-count // self._length))
        ]

    def _row_bytes(self) -> int:
        logits = 16 * self._model.vocabulary
        return self._model.spec.cache_bytes_per_token(self._itemsize) * self._length + logits

    def memory_needed(self, **counts: int) -> int:
        """Refuses if these counts of tokens call for sampling and the model does not fit."""
        if not self._missing(**counts):
            return 0
        needed = self._model.parameters * self._itemsize + _FEWEST_ROWS * self._row_bytes()
        remedy = "Give text with --data, which needs only one layer at a time."
        require_memory(needed, self._device, "Sampling text from the model", remedy, spread=True)
        return needed

    def prepare(self, **counts: int) -> None:
        """Make sure of this many tokens of each part, loading the model at most once."""
        missing = self._missing(**counts)
        if not missing:
            return
        self.memory_needed(**counts)
        module = whole(LazyModel(self._model.fetched().checkpoint, self._device))
        room = free_memory(self._device) // 2 // self._row_bytes()
        batches = -(-len(missing) // max(min(room, _MOST_ROWS[self._device.type]), 1))
        size = -(-len(missing) // batches)
        if self._device.type == "cpu":
            pack_linear_layers(module, size)
        with progress.task("Sampling text", len(missing) * self._length) as advance:
            for start in range(0, len(missing), size):
                wanted = missing[start : start + size]
                prompts = [self._prompt(*one) for one in wanted]
                rows = continue_prompts(
                    module, prompts, self._length, self._chooser(wanted), advance
                )
                for part, known in self._rows.items():
                    new = rows[torch.tensor([name == part for name, _ in wanted])]
                    self._rows[part] = torch.cat([known, new.int()])
                # A cache that cannot be written only costs time.
                with suppress(OSError):
                    write_file(self._file, {name: held(one) for name, one in self._rows.items()})
        del module
        release_memory()

    def take(self, part: str, count: int) -> Tensor:
        self.prepare(**{part: count})
        return self._rows[part].flatten()[:count]

    def fresh(self, count: int, used: int, head: int) -> Tensor:
        """Tokens that a model which has learned from `used` tokens has not seen."""
        part = f"after {used}" if used else "body"
        self.prepare(head=head, **{part: count})
        return self.take(part, count)

    def _is_chat(self, index: int) -> bool:
        return self._tokenizer.chats and index % _CHAT_EVERY == 1

    def _prompt(self, part: str, index: int) -> list[int]:
        chat = self._is_chat(index)
        choices = list(builtin.QUESTIONS if chat else builtin.PLAIN)
        random.Random(f"{self._seed} {part}").shuffle(choices)
        if chat:
            return self._tokenizer.question(choices[index // _CHAT_EVERY % len(choices)])
        return self._tokenizer.opening(choices[index % len(choices)])

    def _chooser(self, wanted: list[tuple[str, int]]) -> Callable[[Tensor, int], Tensor]:
        # Each row has its own draws, so it does not depend on the rows sampled beside it.
        sources = [random.Random(f"{self._seed} {part} {index}") for part, index in wanted]
        draws = torch.tensor([[one.random() for _ in range(self._length)] for one in sources])
        # A plain row stays one document. After its end some models write nothing but more ends.
        plain = [row for row, (_, index) in enumerate(wanted) if not self._is_chat(index)]
        stops = [one for one in self._tokenizer.stops if one < self._model.vocabulary]
        barred = torch.tensor(plain, dtype=torch.long)[:, None], torch.tensor(stops).long()

        def choose(logits: Tensor, position: int) -> Tensor:
            logits[barred] = -torch.inf
            total = logits.softmax(-1, dtype=torch.float32).cumsum(-1)
            point = draws[:, position, None].to(total.device) * total[:, -1:]
            return torch.searchsorted(total, point)[:, 0].clamp_max(total.shape[1] - 1)

        return choose
