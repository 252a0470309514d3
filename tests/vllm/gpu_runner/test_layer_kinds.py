"""With room for every token, each kind of layer gives transformers' tokens."""

import pytest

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
