# A device is a GPU's index, or -1 for the CPU. A stream is its address. Strides count elements.

import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

_Allocate: TypeAlias = Callable[[int], View]

version: str

class Type(enum.Enum):
    fp32 = 0
    fp16 = 1
    bf16 = 2
    fp8 = 3
    bf8 = 4
    int8 = 7
    uint8 = 8
    int32 = 12

class Activation(enum.Enum):
    none = 0
    relu = 1
    gelu = 2
    gelu_tanh = 3
    silu = 4

class Format(enum.Enum):
    bf16 = 0
    fp16 = 1
    int4 = 2

class View:
    def __init__(
        self, array: Any, address: int, type: Type, device: int, shape: Sequence[int], strides: Sequence[int] | None
    ) -> None: ...
    @staticmethod
    def from_dlpack(array: Any, capsule: object, type: Type) -> View: ...
    @property
    def array(self) -> Any: ...
    @property
    def address(self) -> int: ...
    @property
    def type(self) -> Type: ...
    @property
    def element_bytes(self) -> int: ...
    @property
    def device(self) -> int: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def collapses(self) -> bool:
        """Whether one stride walks through all dimensions but the last."""

class Weight:
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def format(self) -> Format: ...
    @property
    def group_size(self) -> int: ...
    @property
    def device(self) -> int: ...
    def result_shape(self, x: View) -> tuple[int, ...]:
        """Raises ValueError for an x of the wrong shape or device."""
    def linear(
        self, x: View, bias: View | None, out: View, activation: Activation, config: str, stream: int
    ) -> None: ...
    def warm_up(self, x_type: Type, out_type: Type, activation: Activation, config: str) -> int: ...
    def unpack(self, out: View, stream: int) -> None:
        """`out` is on the weight's device, or else dense and on the CPU."""
    def update(self, weight: View, scales: View | None, stream: int) -> None: ...
    def to(self, device: int, allocate: _Allocate | None) -> Weight: ...

class Product:
    """a @ b as the fewest calls of the library. `out` has `product_shape`, and the views must outlive it."""

    def __init__(
        self,
        a: View,
        b: View,
        bias: View | None,
        out: View,
        activation: Activation,
        alpha: float,
        beta: float,
        fast_math: bool,
        config: str,
        stream: int,
    ) -> None: ...
    @property
    def calls(self) -> int:
        """Each checks only its own part of `out` for overlap."""
    def workspace_bytes(self) -> int: ...
    def run(self, workspace: View | None) -> None: ...

def product_shape(a: View, b: View) -> tuple[int, ...]:
    """Raises ValueError for shapes that numpy.matmul refuses."""

def grouped_matmul(
    a: list[View],
    b: list[View],
    biases: list[View],
    out: list[View],
    activation: Activation,
    alpha: float,
    beta: float,
    fast_math: bool,
    config: str,
    stream: int,
) -> None:
    """`biases` is empty, or has one for each group."""

def pack(
    weight: View, format: Format, group_size: int | None, scales: View | None, stream: int, allocate: _Allocate | None
) -> Weight: ...
def synchronize(device: int) -> None:
    """Waits for all streams of the device."""

def add_nvrtc_folder(folder: bytes) -> None: ...

class Reduction(enum.Enum):
    sum = 0
    mean = 1
    max = 2
    min = 3

def quantize(x: View, type: Type, codes: View, scales: View, group_size: int, stream: int) -> None:
    """`codes` is any array of bytes, and is written as `type`."""

def transpose(x: View, out: View, stream: int) -> None:
    """Both have three dimensions."""

def reduce(x: View, out: View, reduction: Reduction, stream: int) -> None: ...
def softmax(x: View, out: View, stream: int) -> None: ...
def topk_softmax(x: View, values: View, indices: View, renormalize: bool, stream: int) -> None: ...
def layer_norm(x: View, out: View, weight: View | None, bias: View | None, epsilon: float, stream: int) -> None: ...
def rms_norm(x: View, out: View, weight: View | None, bias: View | None, epsilon: float, stream: int) -> None: ...
def add_rms_norm_quantize(
    x: View,
    residual: View,
    weight: View | None,
    new_residual: View,
    type: Type,
    codes: View,
    scales: View,
    group_size: int,
    epsilon: float,
    stream: int,
) -> None: ...
