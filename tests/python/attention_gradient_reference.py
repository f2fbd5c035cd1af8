"""Attention's gradients by PyTorch's autograd in fp64, and the bound that Kachel's are held to."""

import math

import torch

from attention_reference import Sequence, attend, keys_of, last_place, refuse, spans


def gradients_of(arguments, loss, rounded=lambda x: x):
    """Sums the gradients of loss(out, lse, pick), where pick() gives the same rows of any array of the result's shape.

    Those of k and v are with respect to their true values, and are 0 in the rows that no sequence has.
    """
    q, k, v = (arguments[name] for name in "qkv")
    options = dict(arguments)
    leaves = {
        name: options[name] for name in ("bias", "sinks") if name in options and options[name].is_floating_point()
    }
    leaves = {name: each.detach().double().requires_grad_() for name, each in ({"q": q} | leaves).items()}
    options |= leaves
    found = {name: torch.zeros_like(arguments[name], dtype=torch.float64) for name in [*leaves, "k", "v"]}
    group = q.shape[-2] // k.shape[-2]
    places = range(len(q)) if "cu_seqlens_q" not in options else spans(options["cu_seqlens_q"])
    for number, place in enumerate(places):
        sides = {
            name: keys_of(number, each.detach(), options.get(f"{name}_scale"), options).nan_to_num().requires_grad_()
            for name, each in (("k", k), ("v", v))
        }
        for head in range(0, q.shape[-2], group):
            heads = slice(head, head + group)
            sequence = Sequence(number, leaves["q"][place], *sides.values())
            out, lse = attend(sequence, heads, slice(None), options, rounded)
            loss(out, lse.nan_to_num(neginf=0), lambda x, at=place, of=heads: x[at][:, of].transpose(0, 1)).backward()
        rows = spans(options["cu_seqlens_k"])[number] if "cu_seqlens_k" in options else number
        for name, side in sides.items():
            found[name][rows][: len(side)] = side.grad
    return found | {name: each.grad for name, each in leaves.items() if each.grad is not None}


def assert_gradients(found, arguments, y, dy, dlse=None):
    """`found` has a gradient for some of the arguments' names, and y is the result that they were made from."""
    upstream = dy.double()
    of_lse = torch.zeros_like(upstream[..., :1]) if dlse is None else dlse.mT[..., None].double()

    def loss(out, lse, pick):
        return (out * pick(upstream)).sum() + (lse * pick(of_lse)).sum()

    def loss_of_rounding(out, lse, pick):
        """Every fused backward pass takes each row's product of y and dy from the rounded y."""
        return (
            lse * ((out.detach() - pick(y.detach().double())) * pick(upstream)).sum(-1, keepdim=True)
        ).sum() + 0 * out.sum()

    exact = gradients_of(arguments, loss)
    explicit = gradients_of(arguments, loss, lambda x: x.to(y.dtype).double())
    of_rounding = gradients_of(arguments, loss_of_rounding)
    for name, gradient in found.items():
        assert gradient.shape == arguments[name].shape
        if gradient.numel() == 0:
            continue
        wanted = exact[name]
        baseline = (explicit[name] - wanted).abs().nan_to_num(0, 0, 0).max()
        of_fp32 = 2.0**-16 * math.sqrt(y.shape[-1]) * (1 + wanted.abs().max())
        allowed = (
            2 * baseline + of_rounding[name].abs() + last_place(wanted.abs().amax(-1, keepdim=True), gradient.dtype)
        )
        allowed = allowed + of_fp32
        refuse(f"d{name}", ~((gradient.double() - wanted).abs() <= allowed), gradient, wanted, allowed)
