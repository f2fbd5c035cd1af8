"""Runs in vLLM's environment: `vllm_runs.py JOBS RESULTS`, which are files of JSON. test_vllm.py starts it."""

import collections
import gc
import json
import sys
import traceback
from pathlib import Path

import torch
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.distributed import destroy_model_parallel
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.platforms import PlatformEnum


def served_by_kachel(model):
    kinds = collections.Counter()
    for module in model.modules():
        for holder in (getattr(module, "quant_method", None), getattr(module, "impl", None)):
            bases = [each.__name__ for each in type(holder).__mro__ if each.__name__.startswith("Kachel")]
            kinds.update(bases)
    return dict(kinds)


def wipe(model):
    """Leaves the parameters as the deepest sleep does, and returns their addresses."""
    return [each.data.zero_().data_ptr() for each in model.parameters()]


def generate(llm, job):
    settings = SamplingParams(temperature=0, max_tokens=job["tokens"], logprobs=0, ignore_eos=True, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": each} for each in job["prompts"]], settings, use_tqdm=False)
    steps = [each.outputs[0] for each in outputs]
    return [[[token, top[token].logprob] for token, top in zip(s.token_ids, s.logprobs, strict=True)] for s in steps]


def run(job):
    import_model(job["folder"])
    small = {"max_model_len": 96, "max_num_batched_tokens": 16, "max_num_seqs": 2, "block_size": 32}
    options = small | {"enforce_eager": True, "kv_cache_memory_bytes": 64 << 20} | job["options"]
    llm = LLM(job["folder"], skip_tokenizer_init=True, dtype="bfloat16", gpu_memory_utilization=0.1, **options)
    result = {"served": llm.apply_model(served_by_kachel)[0], "steps": generate(llm, job)}
    if job.get("reload"):
        before = llm.apply_model(wipe)
        llm.collective_rpc("reload_weights")
        llm.reset_prefix_cache()
        result |= {"after_reload": generate(llm, job), "same_memory": llm.apply_model(wipe) == before}
    llm.llm_engine.engine_core.shutdown()
    return result


def claim_kernels():
    """vLLM makes no parameters for a scheme for which it has no kernel, as it has on a GPU. These never run."""
    linear.register_linear_kernel(linear.EmulationNvFp4LinearKernel, PlatformEnum.CPU, "nvfp4")
    linear.register_linear_kernel(linear.EmulationMxfp4LinearKernel, PlatformEnum.CPU, "mxfp4")
    for_blocks = linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU]
    for kernel in (linear.CPUWNA16LinearKernel, linear.EmulationMxfp4LinearKernel, *for_blocks):
        kernel.is_supported = kernel.can_implement = staticmethod(lambda *_, **__: (True, None))
    for experts in (cpu_moe.CPUExpertsFp8, cpu_moe.CPUExpertsInt4, cpu_moe.CPUExpertsInt8, cpu_moe.CPUExpertsMxfp4):
        experts._supports_current_device = staticmethod(lambda: True)


def import_model(folder):
    """vLLM would start another Python to look at the class, which takes longer than all the rest."""
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def main():
    results = {}
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        try:
            results[name] = run(job)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
        destroy_model_parallel()
        gc.collect()
        torch._dynamo.reset()
    Path(sys.argv[2]).write_text(json.dumps(results))


claim_kernels()  # also in the workers of tensor parallelism, which import this file

if __name__ == "__main__":
    main()
