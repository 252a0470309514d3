"""With room for every token, each kind of layer gives transformers' tokens, or is refused."""

import types

import pytest
from vllm.transformers_utils.configs.kimi_linear import KimiLinearConfig

from conversations import DOCUMENT, EVERYTHING, ask, converse
from engines import settle
from tiny_models import NGRAM, Tiny, text, tiny_engine


def exact_engine(tiny, **settings):
    """At 16 bits, a random model's tokens now and then tie."""
    return tiny_engine(tiny, "Lossless", KVTIDE_HOT_DTYPE="f32", **settings)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("latent", EVERYTHING), ("gemma4", EVERYTHING), ("gemma3n", {})],
    ids=["latent", "gemma4", "gemma3n"],
)
def test_latents_and_shared_keys_are_reused_to_the_token(kind, settings, tmp_path):
    tiny = Tiny(kind, tmp_path)
    with exact_engine(tiny, **settings) as llm:
        assert converse(llm, tiny) == ([0, 300, 300], 329, 350)


def test_chunked_layers_go_back_within_their_chunk_and_read_an_earlier_one_again(tmp_path):
    tiny = Tiny("chunked", tmp_path)
    with exact_engine(tiny, speculative_config=NGRAM, KVTIDE_RECENT_TOKENS=1) as llm:
        # The first answer crosses from one chunk of 80 to the next.
        assert ask(llm, tiny, DOCUMENT[:230])[1] == [0]
        assert ask(llm, tiny, [*DOCUMENT[:170], DOCUMENT[170] ^ 1, *text(20, 1)])[1] == [170]
        assert ask(llm, tiny, [*DOCUMENT[:150], DOCUMENT[150] ^ 1, *text(20, 2)])[1] == [0]
        assert settle(llm)[0]["restarts"] == 0


@pytest.mark.parametrize("kind", ["falcon_h1", "zamba2"])
def test_a_layer_with_recurrence_and_attention_resumes_where_its_state_is_kept(kind, tmp_path):
    tiny = Tiny(kind, tmp_path)
    with exact_engine(tiny) as llm:
        assert converse(llm, tiny) == ([0, 288, 288], 320, 320)


def test_a_models_own_class_of_attention_is_refused_by_name(tmp_path):
    recurrence = {"head_dim": 128, "num_heads": 2, "short_conv_kernel_size": 4}
    KimiLinearConfig(
        architectures=["KimiLinearForCausalLM"],
        vocab_size=64,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        qk_nope_head_dim=128,
        v_head_dim=128,
        mla_use_nope=True,
        max_position_embeddings=2048,
        linear_attn_config=recurrence | {"kda_layers": [1], "full_attn_layers": [2]},
    ).save_pretrained(tmp_path)
    tiny = types.SimpleNamespace(path=str(tmp_path))
    with (
        pytest.raises(ValueError, match=r"layers\.1\.self_attn, a MultiHeadLatentAttention"),
        tiny_engine(tiny, load_format="dummy", dtype="bfloat16", enable_prefix_caching=False),
    ):
        pass
