"""A platform on which vLLM's CUDA wheel runs with no GPU. Only tests use it; users on a CPU have
vLLM's CPU wheel.

Under Triton's interpreter it has the GPU's model runner, with speculation, asynchronous scheduling
and piecewise compilation. Otherwise it has the far faster CPU runner, with the few operators that
the wheel lacks written in torch.
"""

import importlib
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

_LIBRARY = torch.library.Library("_C", "FRAGMENT")


def operator(schema):
    def define(function):
        _LIBRARY.define(function.__name__ + schema)
        _LIBRARY.impl(function.__name__, function, "CompositeExplicitAutograd")

    return define


def tensors(count):
    return ", ".join(f"Tensor t{i}" for i in range(count))


def rows(slots, starts):
    """Each row's place in the batch, its slot among the requests, and the span of its tokens."""
    ends = starts.tolist()
    return [(i, slot, ends[i], ends[i + 1]) for i, slot in enumerate(slots.tolist())]


@operator("(int[] nodes) -> ()")
def init_cpu_memory_env(nodes):
    pass


@operator(f"({tensors(4)}, int padded) -> ()")
def gather_block_table_cpu(table, output, slots, counts, padded):
    for i, slot in enumerate(slots.tolist()):
        output[i, : counts[slot]] = table[slot, : counts[slot]]


@operator(f"({tensors(5)}, int size, bool enabled, int pad) -> ()")
def compute_slot_mapping_cpu(table, mapping, slots, starts, positions, size, enabled, pad):
    mapping.fill_(pad)  # kvtide uses none, and this platform has no other attention.


@operator(f"({tensors(7)}) -> ()")
def prepare_prefill_inputs_cpu(ids, following, slots, starts, tokens, prompts, computed):
    for _, slot, start, end in rows(slots, starts):
        first, prompt = int(computed[slot]), int(prompts[slot])
        if first < prompt:
            after = first + end - start
            ids[start:end] = tokens[slot, first:after]
            following[0, slot] = tokens[slot, after] if after < prompt else 0


@operator(f"({tensors(5)}) -> ()")
def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for i, slot, start, end in rows(slots, starts):
        lengths[i] = computed[slot] + end - start
        positions[start:end] = computed[slot] + torch.arange(end - start)


@operator(f"({tensors(8)}, int count, int sampled) -> Tensor")
def combine_sampled_and_draft_tokens_cpu(ids, slots, last, starts, lengths, prompts, *_):
    for i, slot, _, end in rows(slots, starts):
        if lengths[i] > prompts[slot]:
            ids[end - 1] = last[slot, 0]
    return starts[1 : len(slots) + 1].long() - 1


@operator(
    f"({tensors(3)}, Tensor? a, Tensor b, Tensor c, Tensor d, Tensor? e, Tensor f, Tensor g) -> ()"
)
def post_update_cpu(slots, computed, last, bins, sampled, counts, rejected, starts, tokens, totals):
    for i, slot, start, end in rows(slots, starts):
        computed[slot] += end - start - rejected[i]
        for token in sampled[i, : counts[i]].tolist():
            last[slot] = tokens[slot, totals[slot]] = token
            totals[slot] += 1
            if bins is not None:
                bins[slot, token] += 1


@operator(f"({tensors(5)}, bool divide, bool drafting, bool wide) -> Tensor")
def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, divide, drafting, wide):
    heat = temperatures[slots.long()][:, None]
    noise = -torch.empty_like(logits).exponential_().log()
    return (logits + noise * (heat if divide else heat > 0)).argmax(1)


def use_the_gpus_convolution():
    """For decoding. The CPU's is not in the wheel, and cannot take back a draft."""
    from vllm.model_executor.layers.mamba import short_conv
    from vllm.model_executor.layers.mamba.ops import causal_conv1d

    with mock.patch.object(PlainCpu, "is_cpu", return_value=False):
        importlib.reload(causal_conv1d)
    short_conv.causal_conv1d_update = causal_conv1d.causal_conv1d_update
    short_conv.ShortConv.forward_native = short_conv.ShortConv.forward_cuda


class PlainCpu(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # Its runner needs no Triton.

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, config):
        from vllm.triton_utils import HAS_TRITON

        overlaps, graphs = config.scheduler_config.async_scheduling, config.compilation_config
        mode = graphs.mode
        super().check_and_update_config(config)
        if HAS_TRITON:  # Keep what a GPU has.
            config.scheduler_config.async_scheduling = overlaps
            graphs.mode, graphs.backend, graphs.compile_sizes = mode, "eager", []
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False

    @classmethod
    def update_block_size_for_backend(cls, config):
        """A worker calls this after it has loaded the model."""
        super().update_block_size_for_backend(config)
        if config.model_config.is_hybrid:
            use_the_gpus_convolution()
