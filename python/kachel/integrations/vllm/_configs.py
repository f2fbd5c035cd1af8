"""vLLM's own configs of quantisation, whose methods are handed to Kachel's. They stand here so that they pickle."""

from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import (
    QUANTIZATION_METHODS,
    auto_awq,
    auto_gptq,
    fp8,
    get_quantization_config,
    mxfp4,
    register_quantization_config,
)
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors

from . import _experts, _held, _linear, chosen_parts


class _WithKachel:
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        method = super().get_quant_method(layer, prefix)  # type: ignore[misc]
        if method is None or not isinstance(layer, LinearBase | RoutedExperts):
            return method
        if reason := _why_not():
            _held.give_back("all layers", reason)
            return method
        if isinstance(layer, LinearBase) and "linear" in chosen_parts():
            return _linear.method_for(layer, method)
        if isinstance(layer, RoutedExperts) and "experts" in chosen_parts():
            return _experts.method_for(layer, method)
        return method


def _why_not() -> str | None:
    offload = get_current_vllm_config().offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return "a packed weight cannot be offloaded"
    return "VLLM_BATCH_INVARIANT is set" if envs.VLLM_BATCH_INVARIANT else None


class AutoAWQConfig(_WithKachel, auto_awq.AutoAWQConfig): ...


class AutoGPTQConfig(_WithKachel, auto_gptq.AutoGPTQConfig): ...


class CompressedTensorsConfig(_WithKachel, compressed_tensors.CompressedTensorsConfig): ...


class Fp8Config(_WithKachel, fp8.Fp8Config): ...


class GptOssMxfp4Config(_WithKachel, mxfp4.GptOssMxfp4Config): ...


def register() -> None:
    ours = {each.__bases__[1]: each for each in _WithKachel.__subclasses__()}
    for name in list(QUANTIZATION_METHODS):
        if config := ours.get(get_quantization_config(name)):
            register_quantization_config(name)(config)
