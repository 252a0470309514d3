"""A model and its tokenizer, as the commands use them."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from kvtide.hf._chunks import pass_ends
from kvtide.hf._hooks import cache_keyword


@dataclasses.dataclass(frozen=True)
class Runner:
    model: Any
    tokenizer: Any

    @classmethod
    def load(cls, name: str, dtype: str = "float32", device: str = "cpu") -> "Runner":
        """Loads a model by its hub name or from a folder."""
        if device != "cpu" and not torch.cuda.is_available():
            raise ValueError(f"the device is {device}, but this torch has no usable CUDA")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if Path(name).is_dir() and not (Path(name) / "config.json").is_file():
            raise ValueError(f"cannot load the model {name!r}: the folder has no config.json")
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=dtype, trust_remote_code=False
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # The hub, the parsers and the weight formats each have theirs.
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise ValueError(
                f"cannot load the model {name!r} ({cause}); give a folder, or the name of a causal "
                "language model on huggingface.co, such as HuggingFaceTB/SmolLM2-135M-Instruct"
            ) from error
        return cls(model.to(device).eval(), tokenizer)

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config(decoder=True)

    @property
    def context_tokens(self) -> int | None:
        return getattr(self.text_config, "max_position_embeddings", None)

    def check_length(self, tokens: int, remedy: str) -> None:
        if self.context_tokens is not None and tokens > self.context_tokens:
            raise ValueError(
                f"this needs {tokens} positions, but the model has {self.context_tokens}; {remedy}"
            )

    def encode(self, text: str) -> list[int]:
        """The text's tokens. Text that spells a special token stays text."""
        return list(
            self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        )

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def start_tokens(self) -> list[int]:
        start = self.tokenizer.bos_token_id
        return [] if start is None else [start]

    def end_tokens(self) -> set[int]:
        """Those that end a reply."""
        ends = self.model.generation_config.eos_token_id
        return {self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}

    def chat_frame(self) -> tuple[list[int], list[int]]:
        """The tokens that go before and after a user's message."""
        if not self.tokenizer.chat_template:
            return self.start_tokens(), []
        marker = "KVTIDE-MESSAGE"
        text = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": marker}], tokenize=False, add_generation_prompt=True
        )
        before, _, after = text.partition(marker)
        return (
            self.tokenizer.encode(before, add_special_tokens=False),
            self.tokenizer.encode(after, add_special_tokens=False),
        )

    def next_turn(self, history: list[int]) -> list[int]:
        """A conversation that ends in an answer, made ready for the user's next message."""
        if not self.tokenizer.chat_template:
            return history
        turns = [("user", "?"), ("assistant", "KVTIDE-ANSWER"), ("user", "KVTIDE-MESSAGE")]
        text = self.tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in turns], tokenize=False
        )
        between = text.partition(turns[1][1])[2].partition(turns[2][1])[0]
        tokens: list[int] = self.tokenizer.encode(between, add_special_tokens=False)
        return history + tokens[history[-1:] == tokens[:1] :]  # The answer may have ended itself.

    def stock_cache(self) -> Any:
        return transformers.DynamicCache(config=self.model.config)

    def streamer(self) -> Any:
        """For `answer`: prints the text as it comes."""
        return transformers.TextStreamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True)

    @torch.no_grad()
    def step(self, cache: Any, tokens: Sequence[int], keep: int = 1) -> torch.Tensor:
        """Feeds tokens in one pass, and gives the logits that follow the last `keep` of them."""
        ids = torch.tensor([tokens], device=self.model.device)
        arguments = {cache_keyword(self.model): cache, "use_cache": True, "logits_to_keep": keep}
        logits: torch.Tensor = self.model(input_ids=ids, **arguments).logits
        return logits[0, -keep:].float()

    def logits(self, cache: Any, tokens: Sequence[int], step: int, keep: int) -> torch.Tensor:
        """As `step`, in passes of that many tokens."""
        parts = []
        for start, end in self._passes(cache, len(tokens), step):
            wanted = end - (len(tokens) - keep)
            parts.append(self.step(cache, tokens[start:end], min(max(1, wanted), end - start)))
        return torch.cat(parts)[-keep:]

    def read(
        self, cache: Any, tokens: Sequence[int], chunk: int, advance: Callable[[int], None]
    ) -> None:
        """Feeds tokens in chunks, and tells `advance` the size of each."""
        for start, end in self._passes(cache, len(tokens), chunk):
            self.step(cache, tokens[start:end])
            advance(end - start)

    def _passes(self, cache: Any, count: int, size: int) -> Iterator[tuple[int, int]]:
        """The start and end of each pass, among `count` new tokens."""
        held = cache.get_seq_length()
        ends = pass_ends(self.text_config, held, held + count, size)
        return itertools.pairwise(end - held for end in (held, *ends))

    def answer(
        self, cache: Any, tokens: Sequence[int], max_new_tokens: int, streamer: Any = None
    ) -> list[int]:
        """Continues greedily after `tokens`, of which the cache has seen all but the last few."""
        ids = torch.tensor([tokens], device=self.model.device)
        output = self.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            use_cache=True,
            streamer=streamer,
            **{cache_keyword(self.model): cache},
        )
        return list(output[0, len(tokens) :].tolist())


def stock_bytes(cache: Any) -> int:
    """What a stock cache's keys and values would take at 16 bits."""
    tensors = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    return sum(2 * tensor.numel() for tensor in tensors if tensor is not None)
