"""`chat`: a model's replies as they are written, beside a reference's."""

from collections.abc import Iterator
from itertools import zip_longest

import torch

from gqa_convert import progress
from gqa_convert.architectures.model import Model, model_at
from gqa_convert.data.conversations import Message
from gqa_convert.data.tokenizer import Tokenizer
from gqa_convert.errors import RefusedError
from gqa_convert.options import Chat
from gqa_convert.planning.budgets import default_context
from gqa_convert.planning.resources import decoding_bytes
from gqa_convert.results import Conversation, Turn
from gqa_convert.runtime.decoding import Decoder
from gqa_convert.runtime.hardware import pick_device, require_memory
from gqa_convert.runtime.lazy_model import LazyModel
from gqa_convert.runtime.placement import whole
from gqa_convert.runtime.quantised_cache import quantise_cache


def chat(options: Chat) -> Conversation:
    models = [model_at(options.model, options.revision)]
    models += [model_at(options.reference)] if options.reference else []
    device, tokenizers = pick_device(options.device), [Tokenizer(one.source) for one in models]
    if options.system and not tokenizers[0].chats:
        raise RefusedError(
            f"{models[0].source.name} has no chat template, so it takes no system message.",
            "Leave out --system.",
        )
    needed = sum(decoding_bytes(one, default_context(one.spec), device) for one in models)
    remedy = "Leave out --reference, or use a larger device."
    require_memory(needed, device, "This chat", remedy, spread=True)
    speakers = [
        _Speaker(model, tokenizer, cache_dtype, device, options)
        for model, tokenizer, cache_dtype in zip(
            models, tokenizers, (options.cache_dtype, None), strict=False
        )
    ]
    names, turns = [one.name for one in speakers], []
    for prompt in options.prompt or progress.prompts():
        streams, texts = [one.reply(prompt) for one in speakers], [""] * len(speakers)
        with progress.replies(prompt, names) as show:
            for latest in zip_longest(*streams):
                texts = [
                    old if new is None else new for old, new in zip(texts, latest, strict=True)
                ]
                show(texts)
        reference = texts[1] if options.reference else None
        turns.append(Turn(prompt=prompt, reply=texts[0], reference_reply=reference))
    return Conversation(model=names[0], reference=names[1] if names[1:] else None, turns=turns)


class _Speaker:
    """One model and its own side of the conversation. A base model only continues each prompt."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        cache_dtype: str | None,
        device: torch.device,
        options: Chat,
    ) -> None:
        self.name = model.source.name + (f", {cache_dtype} cache" if cache_dtype else "")
        self._tokenizer = tokenizer
        self._options = options
        self._positions = model.spec.positions
        self._history: list[Message] = []
        self._generator = torch.Generator().manual_seed(options.seed)
        network = LazyModel(model.fetched().as_saved, device)
        self._module = whole(quantise_cache(network, cache_dtype))
        if not tokenizer.chats:
            progress.note(f"{self.name} is a base model, so it continues each prompt.")

    def _encoded(self, prompt: str) -> list[int]:
        if not self._tokenizer.chats:
            return self._tokenizer.opening(prompt)
        system = [{"role": "system", "content": self._options.system}] * bool(self._options.system)
        messages = [*system, *self._history, {"role": "user", "content": prompt}]
        return self._tokenizer.encode(self._tokenizer.render(messages, reply_follows=True))

    def reply(self, prompt: str) -> Iterator[str]:
        """The reply so far, after each token."""
        most, ids = self._options.max_tokens, self._encoded(prompt)
        while self._history and len(ids) + min(most, self._positions // 2) > self._positions:
            progress.note(f"{self.name} has no room for the oldest turn, and forgets it.")
            del self._history[:2]
            ids = self._encoded(prompt)
        if len(ids) >= self._positions:
            raise RefusedError(
                f"The prompt has {len(ids):,} tokens, and {self.name} reads {self._positions:,}.",
                "Give a shorter prompt.",
            )
        return self._generated(prompt, ids, min(most, self._positions - len(ids)))

    @torch.no_grad()
    def _generated(self, prompt: str, ids: list[int], most: int) -> Iterator[str]:
        decoder, tokenizer = Decoder(self._module, len(ids) + most), self._tokenizer
        # Some tokenizers drop a leading space, which a continuation needs.
        shown = [] if tokenizer.chats else ids[-8:]
        start, fed, text = len(tokenizer.decode(shown)), ids, ""
        for _ in range(most):
            token = self._chosen(decoder.step(torch.tensor([fed]))[0].float().cpu())
            if token in tokenizer.stops:
                break
            shown, fed = [*shown, token], [token]
            text = tokenizer.decode(shown)[start:]
            yield text.rstrip("\ufffd")  # the first bytes of a character wait for the rest
        self._history += [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": text},
        ]
        yield text

    def _chosen(self, logits: torch.Tensor) -> int:
        if not self._options.temperature:
            return int(logits.argmax())
        weights = ((logits - logits.max()) / self._options.temperature).softmax(-1)
        return int(torch.multinomial(weights, 1, generator=self._generator))
