"""The plug-in for vLLM. Each of vLLM's processes calls `register`, which does nothing unless VLLM_KACHEL is set."""

import os

from ... import __version__

SETTING = "VLLM_KACHEL"
PARTS = ("linear", "experts", "attention")


def chosen_parts() -> tuple[str, ...]:
    text = os.environ.get(SETTING, "").strip().lower()
    if text in ("", "0", "1"):
        return PARTS if text == "1" else ()
    named = {part.strip() for part in text.split(",")}
    if not named <= set(PARTS):
        raise ValueError(f"{SETTING} is {text!r}: set it to 1, or to some of {','.join(PARTS)}")
    return tuple(part for part in PARTS if part in named)


def register() -> None:
    if not (parts := chosen_parts()):
        return
    from vllm import envs

    # vLLM keys its compiled graphs on the variables in this table, and a graph with other kernels must not be reused.
    envs.environment_variables[SETTING] = lambda: (__version__, *parts)
    if "linear" in parts or "experts" in parts:
        from . import _configs

        _configs.register()
        # vLLM's other way writes a checkpoint's tensors straight into the layer's memory, which is packed here.
        os.environ.setdefault("VLLM_RELOAD_MODE", "layerwise")
    if "attention" in parts:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        # A platform's first choice gives way to the next one where it says that it cannot serve a layer.
        for backend in ("KACHEL", AttentionBackendEnum.FLASH_ATTN, AttentionBackendEnum.CPU_ATTN):
            register_backend(backend, f"{__name__}._attention.KachelBackend")
