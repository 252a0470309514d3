"""An option has one name, one default and one error, wherever it is given."""

import dataclasses
import re

import pytest

import kvtide
from kvtide import _core
from kvtide._options import POOL_OPTIONS, Options
from kvtide.client._protocol import pb
from manual import ROOT
from sidecar import SHAPE
from test_surface import flags_in, help_of

CACHE_OPTIONS = {"layers", "budget", *Options.__annotations__} - set(POOL_OPTIONS)


def cpp_fields(struct):
    body = (ROOT / "cachemgr" / "options.h").read_text().split(f"struct {struct} {{")[1]
    return set(re.findall(r"^  [\w:<>]+ (\w+)(?: =.*)?;", body.split("\n};")[0], re.MULTILINE))


def test_names_are_the_same(command):
    layer = {field.name for field in dataclasses.fields(kvtide.Layer)}
    for struct, names in (("CacheOptions", CACHE_OPTIONS), ("LayerOptions", layer)):
        assert cpp_fields(struct) == set(getattr(pb, struct).DESCRIPTOR.fields_by_name) == names
    assert cpp_fields("PoolOptions") >= set(POOL_OPTIONS)
    assert list(pb.Stats.DESCRIPTOR.fields_by_name) == list(kvtide.Stats.__annotations__)
    header = (ROOT / "c" / "kvtide.h").read_text()
    c_fields = re.findall(r"^  [\w* ]+ (\w+);", header, re.MULTILINE)
    assert {*CACHE_OPTIONS, *POOL_OPTIONS, *layer} <= set(c_fields)
    assert f"struct_size {' '.join(kvtide.Stats.__annotations__)}" in " ".join(c_fields)
    variables = re.findall(r'"KVTIDE_(\w+)"', (ROOT / "llama" / "settings.cc").read_text())
    assert {name.lower() for name in variables} == {"budget", *Options.__annotations__}
    # A command takes these three from its model or trace, and never truncates a cache.
    names = CACHE_OPTIONS - {"layers", "max_tokens", "model_id", "rewind_tokens"} | set(
        POOL_OPTIONS
    )
    for name in ("generate", "eval", "replay"):
        assert {f"--{n.replace('_', '-')}" for n in names} <= set(flags_in(help_of(name, command)))


def test_defaults_are_the_same(serve, replay, real_trace, command):
    def chosen(options):
        names = ("policy", "hot_dtype", "sink_tokens", "recent_tokens", "kv_types", "backing")
        return {name: getattr(options, name) for name in names}

    local = chosen(kvtide.Cache(**SHAPE)._native.options())
    link = serve().connect()._connection
    bare = {"layers": [{"query_heads": 1, "kv_heads": 1, "head_dim": 8}], "budget": "1MiB"}
    request = pb.CreateRequest(session=link.session, options=bare)
    assert chosen(link.call("Create", request).options) == local
    assert local == chosen(_core.CacheOptions()) | {"sink_tokens": 4}

    pins = replay(real_trace)[0]["verdict"]["provenance"]
    assert all(pins[name] == local[name] for name in ("policy", "hot_dtype", "recent_tokens"))
    for name in ("generate", "eval", "replay"):
        text = " ".join(help_of(name, command).split())
        for option in ("hot_dtype", "sink_tokens", "recent_tokens"):
            flag = option.replace("_", "-")
            assert re.findall(rf" --{flag} [A-Z].*?\(default: (\w+)", text) == [str(local[option])]


@pytest.mark.parametrize(
    "bad",
    [
        {"budget": "lots"},
        {"budget": "-5%"},
        {"policy": "lru"},
        {"hot_dtype": "f8"},
        {"sink_tokens": 2_000_000},
        {"policy": "qevict", "recent_tokens": 30},
        {"policy": "fixed", "kv_types": "tide3"},
        {"policy": "fixed", "kv_types": "nvm4", "nvm_noise": "loud"},
        {"backing_limit": "1GiB"},
        {"backing": "memory", "backing_limit": "much"},
        {"kernels": "sse"},
        {"threads": 5000},
    ],
    ids=str,
)
def test_errors_are_the_same(bad, serve, command, native, handbook, real_trace):
    with pytest.raises(ValueError) as refusal:
        kvtide.Cache(**SHAPE | bad)
    message = str(refusal.value)
    if not bad.keys() & POOL_OPTIONS:
        with pytest.raises(ValueError, match=f"^{re.escape(message)}$"):
            serve().connect().create(**SHAPE | bad)

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in bad.items()]
    for line in (["generate", "no-model", "-p", "Why?"], ["eval", "no-model", handbook]):
        assert command(*line, *flags) == (2, "", f"kvtide: {message}\n")
    assert command("llama", "--budget=1GiB", *flags) == (2, "", f"kvtide: {message}\n")
    result = native(real_trace, *flags)
    assert (result.returncode, result.stderr.startswith(f"kvtide: {message}")) == (2, True)
