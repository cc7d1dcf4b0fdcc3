"""Text sampled from a model itself: seeded, and cached by model and settings."""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from gqa_convert import progress
from gqa_convert.architectures.model import Model
from gqa_convert.checkpoint.cache import cache_folder
from gqa_convert.checkpoint.documents import digest
from gqa_convert.data import prompts as builtin
from gqa_convert.data import user_turns
from gqa_convert.data.dialogue import Dialogue
from gqa_convert.data.roles import MarkedText, load_texts, save_texts
from gqa_convert.data.tokenizer import Tokenizer
from gqa_convert.data.turns import TurnFormat
from gqa_convert.plan import CHAT_ROW, MOST_ROWS, ROW
from gqa_convert.progress import Tick
from gqa_convert.runtime.decoding import continue_prompts, pack_linear_layers
from gqa_convert.runtime.hardware import compute_dtype, free_memory, release_memory, require_memory
from gqa_convert.runtime.lazy_model import LazyModel
from gqa_convert.runtime.placement import whole

_FEWEST_ROWS = 8


def fresh_part(used: int) -> str:
    """The rows for a model that has learned from `used` tokens."""
    return f"after {used}" if used else "body"


class ModelSamples:
    """Separate sets of rows: `head` is held out; `body` and any others are learned from."""

    def __init__(self, model: Model, tokenizer: Tokenizer, seed: int, device: torch.device) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._seed = seed
        self._device = device
        self._turns = TurnFormat(tokenizer)
        self.length = min(CHAT_ROW if tokenizer.chats else ROW, model.spec.positions)
        script: list[object] = [builtin.PLAIN, builtin.QUESTIONS]
        if tokenizer.chats:
            script += [user_turns.SCRIPT, tokenizer.backend.chat_template]
        key = digest(model.source.stamp, seed, self.length, *script)
        self._file = cache_folder() / "samples" / f"{key}.safetensors"
        self._rows: dict[str, MarkedText] = defaultdict(
            lambda: MarkedText.of([], []).reshaped(0, self.length)
        )
        with suppress(OSError, SafetensorError):
            self._rows |= load_texts(self._file)
        self._itemsize = compute_dtype(model.checkpoint.dtype, device).itemsize

    def missing(self, **counts: int) -> list[tuple[str, int]]:
        return [
            (part, index)
            for part, count in counts.items()
            for index in range(len(self._rows[part]), -(-count // self.length))
        ]

    def _row_bytes(self) -> int:
        logits = 16 * self._model.vocabulary
        return self._model.spec.cache_bytes_per_token(self._itemsize) * self.length + logits

    def rows_at_once(self) -> int:
        """About how many rows a batch will have, reckoned before the model is loaded."""
        spare = free_memory(self._device) - self._model.parameters * self._itemsize
        return max(min(spare // 2 // self._row_bytes(), MOST_ROWS[self._device.type]), _FEWEST_ROWS)

    def memory_needed(self, **counts: int) -> int:
        """Refuses if these counts of tokens call for sampling and the model does not fit."""
        if not self.missing(**counts):
            return 0
        needed = self._model.parameters * self._itemsize + _FEWEST_ROWS * self._row_bytes()
        remedy = "Give text with --data, which needs only one layer at a time."
        require_memory(needed, self._device, "Sampling text from the model", remedy, spread=True)
        return needed

    def prepare(self, **counts: int) -> None:
        """Make sure of this many tokens of each part, loading the model at most once."""
        missing = self.missing(**counts)
        if not missing:
            return
        self.memory_needed(**counts)
        module = whole(LazyModel(self._model.fetched().checkpoint, self._device))
        room = free_memory(self._device) // 2 // self._row_bytes()
        batches = -(-len(missing) // max(min(room, MOST_ROWS[self._device.type]), 1))
        size = -(-len(missing) // batches)
        if self._device.type == "cpu":
            pack_linear_layers(module, size)
        with progress.task("Sampling text", len(missing) * self.length) as advance:
            for start in range(0, len(missing), size):
                wanted = missing[start : start + size]
                rows = self._sampled(module, wanted, advance)
                for part, known in self._rows.items():
                    new = rows[torch.tensor([name == part for name, _ in wanted])]
                    self._rows[part] = MarkedText.joined([known, new])
                # A cache that cannot be written only costs time.
                with suppress(OSError):
                    save_texts(self._file, self._rows)
        del module
        release_memory()

    def take(self, part: str, count: int) -> MarkedText:
        self.prepare(**{part: count})
        return self._rows[part].reshaped(-1)[:count]

    def fresh(self, count: int, used: int, head: int) -> MarkedText:
        """Tokens that a model which has learned from `used` tokens has not seen."""
        part = fresh_part(used)
        self.prepare(head=head, **{part: count})
        return self.take(part, count)

    def _sampled(self, module: Any, wanted: list[tuple[str, int]], tick: Tick) -> MarkedText:
        """Every second row of a chat model holds conversations."""
        dialogues = {
            row: Dialogue(self._tokenizer, self._turns, self._random(part, index, "user"))
            for row, (part, index) in enumerate(wanted)
            if self._tokenizer.chats and index % 2 == 0
        }
        prompts = [
            dialogues[row].tokens[:] if row in dialogues else self._opening(*one)
            for row, one in enumerate(wanted)
        ]
        choose = self._chooser(wanted, dialogues)
        rows = MarkedText.plain(continue_prompts(module, prompts, self.length, choose, tick).int())
        for row, dialogue in dialogues.items():
            rows.roles[row] = torch.tensor(dialogue.roles[: self.length])
        return rows

    def _random(self, *names: object) -> random.Random:
        return random.Random(" ".join(map(str, (self._seed, *names))))

    def _opening(self, part: str, index: int) -> list[int]:
        choices = list(builtin.PLAIN)
        self._random(part).shuffle(choices)
        place = index // 2 if self._tokenizer.chats else index
        return self._tokenizer.opening(choices[place % len(choices)])

    def _chooser(
        self, wanted: list[tuple[str, int]], dialogues: Mapping[int, Dialogue]
    ) -> Callable[[Tensor, int], Tensor]:
        # Each row has its own draws, so it does not depend on the rows sampled beside it.
        sources = [self._random(*one) for one in wanted]
        draws = torch.tensor([[one.random() for _ in range(self.length)] for one in sources])
        # A plain row stays one document. After its end some models write nothing but more ends.
        plain = [row for row in range(len(wanted)) if row not in dialogues]
        stops = [one for one in self._tokenizer.stops if one < self._model.vocabulary]
        barred = torch.tensor(plain, dtype=torch.long)[:, None], torch.tensor(stops).long()

        def choose(logits: Tensor, position: int) -> Tensor:
            logits[barred] = -torch.inf
            total = logits.softmax(-1, dtype=torch.float32).cumsum(-1)
            point = draws[:, position, None].to(total.device) * total[:, -1:]
            chosen = torch.searchsorted(total, point)[:, 0].clamp_max(total.shape[1] - 1)
            if not dialogues:
                return chosen
            tokens = chosen.tolist()
            for row, dialogue in dialogues.items():
                tokens[row] = dialogue.token(position, tokens[row])
            return chosen.new_tensor(tokens)

        return choose
