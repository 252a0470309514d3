"""Talk with a model, about a document or not, inside a KV budget."""

import argparse
import math
from pathlib import Path

from kvtide._cache import Cache
from kvtide._cli import arguments as shared
from kvtide._cli.chat_session import Session, show_progress
from kvtide._options import SHARE_FLOOR_TOKENS, Options
from kvtide._precheck import check_early
from kvtide._saved_chat import SavedChat
from kvtide._text import read_text

NAME = "chat"
EXAMPLE = "kvtide chat HuggingFaceTB/SmolLM2-135M-Instruct -d report.txt"

_BUDGET = "20%"
_SAVED = ("document", "system", "budget", "hot_dtype", "no_probe")  # What a saved chat has settled.


def _temperature(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser, chunk=False)
    parser.add_argument("-d", "--document", type=Path, help="a text file to talk about")
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument(
        "--budget",
        help="a size such as 32MiB, lossless, or a share of the 16-bit cache that the conversation "
        f"so far would fill, counted as at least {SHARE_FLOOR_TOKENS} tokens "
        f"(default: {_BUDGET}%)",
    )
    parser.add_argument(
        "--resume", metavar="FILE", type=Path, help="go on with a chat that /save wrote"
    )
    parser.add_argument(
        "--max-new-tokens", type=shared.at_least(1), default=512, help="an answer (default: 512)"
    )
    parser.add_argument(
        "--temperature", type=_temperature, default=0.0, help="(default: 0, the likeliest token)"
    )
    group = parser.add_argument_group("cache options")
    group.add_argument(
        "--device", type=str.lower, default="cpu", help="for the model too: cpu, cuda or cuda:N"
    )
    group.add_argument(
        "--backing", help="memory or a folder: where warm windows keep their exact pages"
    )
    group.add_argument("--hot-dtype", help="f16, bf16 or f32 (default: f16; bf16 for a bf16 model)")
    group.add_argument(
        "--no-probe",
        action="store_const",
        const=True,
        help="do not probe the model for the heads that look things up, but learn them as it reads",
    )


def _check_resume(arguments: argparse.Namespace) -> None:
    for name in _SAVED:
        if getattr(arguments, name) is not None:
            raise ValueError(
                f"--{name.replace('_', '-')} cannot take effect with --resume, since a saved chat "
                "keeps its own; leave out one of them"
            )
    if not arguments.resume.is_file():
        raise ValueError(f"cannot resume {arguments.resume}: no such file; give one from /save")
    cache = Cache.load(arguments.resume, backing=arguments.backing)
    SavedChat.from_bytes(cache.note)
    if arguments.backing is not None and not cache.stats().backing_limit_bytes:
        raise ValueError("--backing cannot take effect, since that chat began with none; omit it")


def run(arguments: argparse.Namespace) -> None:
    if arguments.resume is not None:
        _check_resume(arguments)
    if arguments.system is not None and not arguments.system.strip():
        raise ValueError("--system is empty; give an instruction, or leave it out")
    document = None if arguments.document is None else read_text(arguments.document).strip()
    budget = _BUDGET if arguments.budget is None else arguments.budget
    options = Options(device=arguments.device, backing=arguments.backing)
    if arguments.hot_dtype is not None:
        options["hot_dtype"] = arguments.hot_dtype
    check_early(budget, options)

    from kvtide.hf import Conversation
    from kvtide.hf._runner import Runner

    runner = Runner.load(arguments.model, arguments.dtype, arguments.device)
    model, tokenizer = runner.model, runner.tokenizer
    if arguments.resume is not None:
        chat = Conversation.load(
            model, tokenizer, arguments.resume, progress=show_progress, **options
        )
    else:
        chat = Conversation(
            model,
            tokenizer,
            budget,
            system=arguments.system,
            document=document,
            progress=show_progress,
            probe=not arguments.no_probe,
            **options,
        )
    Session(chat, arguments.max_new_tokens, arguments.temperature).run()
