"""A platform on which vLLM's CUDA wheel runs with no GPU. Only tests use it; users on a CPU have
vLLM's CPU wheel.

Under Triton's interpreter it has the GPU's model runner, with speculation, asynchronous scheduling
and piecewise compilation. Otherwise it has the far faster CPU runner, with the few operators that
the wheel lacks in cpu_operators.py.
"""

import importlib
from unittest import mock

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

import cpu_operators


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
            from vllm.model_executor.layers.mamba.ops import ssd_combined

            use_the_gpus_convolution()
            ssd_combined._mamba_chunk_scan_combined_fwd = cpu_operators.scan
