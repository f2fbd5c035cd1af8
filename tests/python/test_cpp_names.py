"""A name in namespace kachel must keep working, so none may come or go by accident."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CLANG = shutil.which("clang++-22")
HOST = """
    AddRmsNormQuantizeOptions Allocator BadCall BasicMatrix Batch CkShuffleOptions ConstMatrix ConstVector Device
    ElementFunction Elementwise Error Format Group LinearOptions MatmulOptions Matrix NormOptions PackOptions
    PackedWeight PlainParts QuantizeOptions Reduction RowOptions Stream TopkSoftmaxOptions TransposeOptions Unavailable
    UpdateOptions WeightInfo ConstTensor Extents Tensor kMaxTensorRank
    add_rms_norm_quantize ck_shuffle ck_unshuffle grouped_linear grouped_matmul layer_norm
    linear linear_workspace_bytes matmul matmul_workspace_bytes pack quantize reduce rms_norm softmax topk_softmax
    MapOptions NamedNumber NamedTensor TensorDescriptor elementwise permute reduce_workspace_bytes transpose warm_up
    Alignment AttentionOptions attention attention_workspace_bytes
    AttentionGradients AttentionResults attention_backward attention_backward_workspace_bytes
    EinsumOptions Im2colOptions PoolOptions Pooling einsum einsum_workspace_bytes im2col pool reduce_dims topk
    topk_workspace_bytes
    AppendKvOptions MergeAttentionOptions RopeOptions append_kv merge_attention rope
    Normalized QkvSteps linear_add_norm linear_qkv
    ConvOptions conv conv_backward_input conv_backward_weight conv_workspace_bytes
    conv_backward_input_workspace_bytes conv_backward_weight_workspace_bytes
    MoeOptions moe moe_workspace_bytes
    ConcatOptions StackOptions MoeSortOptions concat moe_sort moe_sort_workspace_bytes stack Scoring
"""
MEMBERS = {"shape", "threads", "elements", "kBytes"}
# The template parameters of kLoadsOf and of the aliases, which clang lists as if they were the namespace's.
PARAMETERS = {"A", "D", "Rank", "Stage", "T", "View"}
NAMESPACES = {"detail", "on_simulator"}


def documented_for_kernels():
    section = (ROOT / "docs/tile-layer.md").read_text().split("## Public names")[1]
    table = next(part for part in section.split("\n\n") if part.startswith("|"))
    return {name for name in re.findall(r"`(\w+)`", table) if not name.startswith("KACHEL_")} - MEMBERS


def declared_by(folders):
    headers = [path for folder in folders for path in sorted((ROOT / "include/kachel" / folder).glob("*.hpp"))]
    command = [CLANG, "-std=c++20", f"-I{ROOT}/include", "-fsyntax-only", "-Xclang", "-ast-list", "-xc++", "-"]
    source = "".join(f'#include "{path}"\n' for path in headers)
    listing = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
    return set(re.findall(r"^kachel::(\w+)$", listing, re.MULTILINE)) - PARAMETERS - NAMESPACES


@pytest.mark.skipif(not CLANG, reason="there is no clang++-22")
def test_the_headers_declare_the_public_names_and_no_others():
    promised = documented_for_kernels() | set(HOST.split()) | {"Config"}  # which docs/config.md describes
    assert declared_by(["core", "tile", "pipeline", "gemm", "ops", "host"]) == promised
