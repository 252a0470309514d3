"""Real vLLM engines with kvtide in them, in this process or behind `vllm serve`."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from unittest import mock

import openai

from manual import blocks, commands
from sidecar import until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HANDBOOK = (Path(__file__).parents[2] / "examples" / "handbook.txt").read_text()
BLOCK_BYTES = 32 * 23_040  # 32 tokens of that model, at 16 bits.

_PLUGIN = tempfile.TemporaryDirectory(prefix="kvtide")


def use_plain_cpu():
    """Installs plain_cpu.py as a platform plugin, for this process and its children."""
    folder = Path(_PLUGIN.name)
    (folder / "plain_cpu_plugin.py").write_text("def name(): return 'plain_cpu.PlainCpu'\n")
    info = folder / "plain_cpu-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plain_cpu\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\nplain_cpu = plain_cpu_plugin:name\n"
    )
    sys.path.append(str(folder))
    os.environ.update(
        PYTHONPATH=f"{folder}:{Path(__file__).parent}",
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_CACHE_ROOT=str(folder / "cache"),
    )
    if os.environ.get("TRITON_INTERPRET"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then takes Triton with no driver.


@contextlib.contextmanager
def engine(model, budget, pool_bytes, **settings):
    """Settings in capitals are kvtide's variables."""
    import vllm
    from vllm.distributed import cleanup_dist_env_and_memory

    variables = {name: str(settings.pop(name)) for name in list(settings) if name.isupper()}
    defaults = {
        "dtype": "float32",
        "enforce_eager": True,  # For a quick start.
        "kv_cache_memory_bytes": pool_bytes,
        "max_model_len": 4352,
        "max_num_batched_tokens": 256,
    }
    with mock.patch.dict(os.environ, variables, KVTIDE_BUDGET=budget):
        try:
            llm = vllm.LLM(model, **defaults | settings)
            try:
                yield llm
            finally:
                llm.llm_engine.engine_core.shutdown()
        finally:
            cleanup_dist_env_and_memory()


def greedy(count, **options):
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=count, **options)


def prompts(*token_lists):
    return [{"prompt_token_ids": tokens} for tokens in token_lists]


def scheduler(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def settle(llm):
    """Steps until the workers have heard of the last requests, and gives each one's statistics."""
    core = llm.llm_engine.engine_core.engine_core
    while core.scheduler.has_requests() or core.batch_queue:
        llm.llm_engine.step()
    return llm.collective_rpc("kvtide_stats")


def assert_all_is_free(llm):
    assert all(stats["caches"] == 0 for stats in settle(llm))
    assert scheduler(llm).kv_cache_manager.usage == 0
    assert llm.reset_prefix_cache()
    for stats in settle(llm):
        assert stats["checkpoints"] == stats["held_bytes"] == stats["backing_bytes"] == 0


class Serve:
    """`vllm serve` on loopback."""

    def __init__(self, folder, *flags, pool_bytes=64 * BLOCK_BYTES, **environment):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port = probe.getsockname()[1]
        self._log = Path(folder) / f"vllm-{self._port}.log"
        # The manual's own line, whose first word sets the budget.
        budget, program, *line = shlex.split(commands(blocks("vllm.md", "sh")[0])[0])
        environment = dict([budget.split("=")]) | environment
        line = [Path(sys.executable).with_name(program), *line, "--dtype", "float32"]
        line += ["--host", "127.0.0.1", "--port", self._port, "--max-model-len", 2048]
        line += [
            "--kv-cache-memory-bytes",
            pool_bytes,
            "--enable-prompt-tokens-details",
            *flags,
        ]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                list(map(str, line)),
                stdout=log,
                stderr=log,
                env=os.environ | environment,
                start_new_session=True,
            )
        self.url = f"http://127.0.0.1:{self._port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    @property
    def log(self):
        return self._log.read_text()

    def metric(self, name):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        lines = opener.open(f"{self.url}/metrics").read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))

    def __enter__(self):
        try:
            until(lambda: "startup complete" in self.log or self._process.poll() is not None, 600)
            assert self._process.poll() is None, self.log
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
