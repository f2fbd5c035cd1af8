"""Has a quantising library write the checkpoints in this folder: write.py LIBRARY [CASE]...

Each library needs an environment with itself, PyTorch and transformers, and none needs a GPU. Beside each checkpoint
goes products.npz, with each weight's product with a fixed x. The weights are the library's own quantised ones where it
can give those without a GPU, and otherwise the floats that it was given.
"""

import copy
import importlib.metadata
import json
import os
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import torch
import transformers

HERE = Path(__file__).parent
SIZES = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 32}
TOKENS = torch.randint(1, 16, (8, 1, 64), generator=torch.Generator().manual_seed(0))
KEPT = ("model.safetensors", "config.json", "quantize_config.json", "hf_quant_config.json")


def probe(k):
    return torch.tensor(np.random.default_rng(0).integers(-4, 5, (2, k)), dtype=torch.float32)


def tiny(kind="llama", dtype=torch.bfloat16, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | (sizes if kind == "llama" else EXPERTS))
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def tokenizer():
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(i): i for i in range(16)}, unk_token="1"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2", unk_token="1")


def products(weights):
    """Of [N, K] or [E, N, K] values, by their layers' names."""
    return {name: (probe(each.shape[-1]) @ each.detach().float().mT).numpy() for name, each in weights.items()}


def projections(model):
    return {name: each for name, each in model.named_modules() if name.endswith("_proj")}


def modelopt(folder, recipe, kind="llama", mixed=False, block=None):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model, config = tiny(kind), copy.deepcopy(getattr(mtq, recipe))
    for entry in config["quant_cfg"] if block else ():
        for stage in entry["cfg"] if isinstance(entry.get("cfg"), list) else [entry.get("cfg") or {}]:
            sides = stage.get("block_sizes") or {}
            sides |= {axis: block for axis in sides if isinstance(axis, int)}
    if mixed:
        config["quant_cfg"] += [{"quantizer_name": "*self_attn*_proj*t_quantizer", "cfg": {"num_bits": (4, 3)}}]
        config["quant_cfg"] += [{"quantizer_name": "*self_attn*_proj*output_quantizer", "enable": False}]
    mtq.quantize(model, config, lambda each: [each(tokens) for tokens in TOKENS])
    floats = copy.deepcopy(model)
    export_hf_checkpoint(model, export_dir=folder)
    # Exporting changes the scales of layers that share an input, and most fake quantisers need a GPU. So these are the
    # values from before, with the factors on the inputs, and the test allows for the rounding.
    weights = {name: each.weight for name, each in projections(floats).items()}
    for name, each in projections(floats).items():
        if (factors := each.input_quantizer.pre_quant_scale) is not None:
            weights[name] = each.weight.float() * factors
    for name, each in floats.named_parameters():
        if each.ndim == 3:
            weights[name] = each.mT if floats.get_submodule(name.rpartition(".")[0]).is_transposed else each
    return weights


def auto_round(folder, scheme, format="auto_round", layer_config=None, **options):
    from auto_round import AutoRound

    options |= {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu"}  # so that it needs no data set
    job = AutoRound(tiny(), tokenizer(), scheme=scheme, layer_config=layer_config, **options)
    job.quantize_and_save(str(folder), format=format)
    return {name: each.weight for name, each in projections(tiny()).items()}


def quark(folder, scheme, layer_config=None, kind="llama"):
    os.environ["QUARK_DISABLE_COMPILE"] = "1"
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
    from quark.torch.utils.llm import preprocess_for_quantization

    config = LLMTemplate.get(kind).get_config(scheme, layer_config=layer_config)
    preprocess_for_quantization(model := tiny(kind))
    model = ModelQuantizer(config).quantize_model(model, torch.utils.data.DataLoader(TOKENS[:, 0]))
    model = ModelQuantizer.freeze(model)
    # Freezing leaves a weight that is quantised in stages as it was.
    weights = {name: each.get_quant_weight(each.weight).clone() for name, each in projections(model).items()}
    export_safetensors(model, folder)
    return weights


def gptqmodel(folder, width=32, **options):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # it refuses the single one that two cores get
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    with tempfile.TemporaryDirectory() as floats:
        tiny(dtype=torch.float16, hidden_size=width, head_dim=width // 2).save_pretrained(floats)
        tokenizer().save_pretrained(floats)
        job = GPTQModel.load(floats, QuantizeConfig(group_size=32, device="cpu", offload_to_disk=False, **options))
        job.quantize([{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in TOKENS])
        job.save(str(folder))
    backend = BACKEND.TORCH_AWQ if options.get("method") == "awq" else BACKEND.TORCH
    model = GPTQModel.load(str(folder), device="cpu", backend=backend, dtype=torch.float16).model
    return {name: each(torch.eye(each.in_features).half()).T for name, each in projections(model).items()}


def autoawq(folder):
    """Its search for scales does not run on this transformers, so only its rounding and its layers do the work."""
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer

    model, config, weights = tiny(dtype=torch.float16), AwqConfig(q_group_size=32), {}
    quantizer = AwqQuantizer.__new__(AwqQuantizer)
    quantizer.group_size, quantizer.zero_point, quantizer.w_bit = 32, True, 4
    for name, layer in projections(model).items():
        layer.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(layer.weight.data)
        weights[name] = layer.weight
        model.set_submodule(name, WQLinear_GEMM.from_linear(layer, 4, 32, False, scales.T.contiguous(), zeros.T))
    model.config.quantization_config = config.to_transformers_dict()
    model.save_pretrained(folder)
    return weights


CASES = {
    "nvidia-modelopt": {
        "fp8": lambda f: modelopt(f, "FP8_DEFAULT_CFG"),
        "fp8-rows": lambda f: modelopt(f, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
        "fp8-blocks": lambda f: modelopt(f, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", block=16),
        "mxfp8": lambda f: modelopt(f, "MXFP8_DEFAULT_CFG"),
        "mxfp4": lambda f: modelopt(f, "W4A8_MXFP4_FP8_CFG"),
        "int8": lambda f: modelopt(f, "INT8_SMOOTHQUANT_CFG"),
        "int4": lambda f: modelopt(f, "INT4_AWQ_CFG", block=16),
        "int4-for-fp8": lambda f: modelopt(f, "W4A8_AWQ_BETA_CFG", block=16),
        "nvfp4-for-fp8": lambda f: modelopt(f, "W4A8_NVFP4_FP8_CFG"),
        "mixed": lambda f: modelopt(f, "NVFP4_DEFAULT_CFG", mixed=True),
        "nvfp4-experts": lambda f: modelopt(f, "NVFP4_DEFAULT_CFG", "mixtral"),
        "nvfp4-stacked": lambda f: modelopt(f, "NVFP4_DEFAULT_CFG", "gpt_oss"),
        "fp8-stacked": lambda f: modelopt(f, "FP8_DEFAULT_CFG", "gpt_oss"),
    },
    "auto-round": {
        "gptq": lambda f: auto_round(
            f, "W4A16", group_size=32, layer_config={"down_proj": {"bits": 8, "group_size": 64}}
        ),
        "zeros": lambda f: auto_round(f, "W4A16", "auto_round:gptqmodel", group_size=32, sym=False),
        "awq": lambda f: auto_round(f, "W4A16", "auto_round:auto_awq", group_size=32, sym=False),
        "symmetric-awq": lambda f: auto_round(f, "W4A16", "auto_awq", group_size=32),
        "mxfp8": lambda f: auto_round(f, "MXFP8"),
        "mxfp4": lambda f: auto_round(f, "MXFP4"),
        "nvfp4": lambda f: auto_round(f, "NVFP4", dataset=list(TOKENS), seqlen=64, nsamples=8, batch_size=1),
        "fp8": lambda f: auto_round(f, "FP8_STATIC", dataset=list(TOKENS), seqlen=64, nsamples=8, batch_size=1),
    },
    "amd-quark": {
        "fp8": lambda f: quark(f, "fp8", {"*down_proj": "ptpc_fp8", "*o_proj": "int8"}),
        "mxfp4": lambda f: quark(f, "mxfp4"),
        "nvfp4": lambda f: quark(f, "nvfp4"),
        "mxfp4-experts": lambda f: quark(f, "mxfp4", kind="gpt_oss"),
        "int4": lambda f: quark(f, "int4_wo_32", {"*down_proj": "uint4_wo_32"}),
    },
    "gptqmodel": {
        "dynamic": lambda f: gptqmodel(
            f, dynamic={r"-:.*k_proj": {}, r"+:.*down": {"bits": 8, "group_size": 64}, r".*mlp": {"sym": False}}
        ),
        "act-order": lambda f: gptqmodel(f, desc_act=True, act_group_aware=False, sym=False),
        "awq": lambda f: gptqmodel(f, width=64, method="awq", format="gemm", sym=True),
    },
    "autoawq": {"gemm": autoawq},
}


def write(library, case):
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        weights = CASES[library][case](Path(scratch))
        source = next(Path(scratch).rglob("*.safetensors"))
        shutil.rmtree(home := HERE / f"{library}.{case}", ignore_errors=True)
        home.mkdir()
        for name in KEPT:
            if (file := source if name == "model.safetensors" else source.with_name(name)).exists():
                shutil.copyfile(file, home / name)
    np.savez_compressed(home / "products.npz", **products(weights))
    versions = json.loads((HERE / "versions.json").read_text()) | {library: importlib.metadata.version(library)}
    (HERE / "versions.json").write_text(json.dumps(versions, indent=2) + "\n")


if __name__ == "__main__":
    for each in sys.argv[2:] or CASES[sys.argv[1]]:
        try:
            write(sys.argv[1], each)
        except Exception:
            print(f"FAILED: {each}\n{traceback.format_exc(-3)}")
