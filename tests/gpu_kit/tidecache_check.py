"""TideCache on a GPU beside the stock cache. Exits with 77 if either cannot be imported."""

import sys

import torch

try:
    import transformers

    from kvtide.hf import TideCache
    from kvtide.hf._hooks import cache_keyword
except ImportError as error:
    print(f"Skipped: {error}")
    sys.exit(77)


@torch.no_grad()
def logits(model, cache, ids):
    steps = [ids[:, :300], *ids[:, 300:].split(1, dim=1)]
    outputs = [model(step, **{cache_keyword(model): cache}).logits for step in steps]
    return torch.cat(outputs, dim=1).float()


@torch.no_grad()
def check_that_a_plain_step_does_not_wait(model, cache, ids):
    mask = torch.ones(1, ids.shape[1] + 1, dtype=torch.long, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    model(ids[:, :1], attention_mask=mask, **{cache_keyword(model): cache})
    torch.cuda.set_sync_debug_mode("default")


def main():
    config = transformers.LlamaConfig(
        vocab_size=200,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    ids = torch.randint(200, (1, 340), device="cuda")
    for dtype, limit in ((torch.float32, 0.002), (torch.float16, 0.01), (torch.bfloat16, 0.05)):
        model = transformers.LlamaForCausalLM(config).to("cuda", dtype).eval()
        expected = logits(model, transformers.DynamicCache(), ids)
        for budget, most in (("1GiB", limit), ("160KiB", 0.2)):
            cache = TideCache(model, budget, probe=False)
            error = float((logits(model, cache, ids) - expected).norm() / expected.norm())
            print(f"{dtype} at {budget}: the logits are off by {error:.2g}")
            assert error < most
        assert cache.stats().warm_windows > 0
        check_that_a_plain_step_does_not_wait(model, cache, ids)


if __name__ == "__main__":
    main()
