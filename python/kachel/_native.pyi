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
    fp8_fnuz = 5
    bf8_fnuz = 6
    int8 = 7
    uint8 = 8
    e8m0 = 11
    int32 = 12

class Activation(enum.Enum):
    none = 0
    relu = 1
    gelu = 2
    gelu_tanh = 3
    silu = 4
    swiglu = 5

class Format(enum.Enum):
    bf16 = 0
    fp16 = 1
    int4 = 2
    fp8 = 3
    bf8 = 4
    fp8_fnuz = 5
    bf8_fnuz = 6
    int8 = 5
    mxfp4 = 6
    nvfp4 = 7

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

class WeightInfo:
    """As in kachel/host/weight.hpp, and read-only."""

    shape: tuple[int, ...]
    format: Format
    group_size: int
    group_rows: int
    scale_rows: int
    scale_cols: int
    scale_type: Type
    has_zeros: bool
    sparse: bool
    gated: bool

class Weight:
    """The experts' dimension comes first in any array that has it, and the rows of each array are evenly spaced."""

    @property
    def info(self) -> WeightInfo: ...
    @property
    def device(self) -> int: ...
    @property
    def captured(self) -> bool:
        """Whether a graph has ever captured a launch on it."""
    @property
    def allocation(self) -> View:
        """What `allocate` returned for its memory."""
    def group_index(self) -> bytes:
        """K values of int32, or none."""
    def memory_as_tensor(self) -> Any:
        """The packed bytes themselves, for PyTorch."""
    def result_shape(self, x: View, activation: Activation) -> tuple[int, ...]:
        """Raises ValueError for an x of the wrong shape or device."""
    def linear(
        self,
        x: View,
        x_scales: View | None,
        x_group_size: int,
        offsets: View | None,
        bias: View | None,
        out: View,
        activation: Activation,
        fast_math: bool,
        config: str,
        stream: int,
        empty: Callable[[tuple[int, ...], Type, int], View],
    ) -> View | None:
        """Returns the scratch, if it has taken any from `empty`."""
    def warm_up(
        self, x_type: Type, x_group_size: int, out_type: Type, activation: Activation, fast_math: bool, config: str
    ) -> int: ...
    def unpack(self, out: View, stream: int) -> None: ...
    def unpack_parts(
        self, codes: View | None, scales: View | None, zeros: View | None, global_scale: View | None, stream: int
    ) -> None: ...
    def update(
        self,
        weight: View,
        scales: View | None,
        zeros: View | None,
        global_scale: View | None,
        stream: int,
        allocate: _Allocate,
    ) -> None: ...
    def to(self, device: int, allocate: _Allocate) -> Weight: ...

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
    weight: View,
    scales: View | None,
    zeros: View | None,
    global_scale: View | None,
    group_index: View | None,
    format: Format,
    group_rows: int,
    group_size: int | None,
    sparse: bool,
    gated: bool,
    stream: int,
    allocate: _Allocate,
) -> Weight: ...
def allocate(size: int, device: int) -> tuple[object, int]:
    """An object that holds the memory, and its address."""

def upload(to: View, host_address: int, size: int, stream: int) -> None:
    """In the stream's order, and finished on return. So is `download`."""

def download(host_address: int, source: View, size: int, stream: int) -> None: ...
def synchronize(device: int) -> None:
    """Waits for all streams of the device."""

def use_amd_gpus() -> None:
    """From now on a GPU's index counts AMD's. Raises ValueError if the process has used NVIDIA's."""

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

def ck_shuffle(x: View, out: View, stream: int) -> None: ...
def ck_unshuffle(x: View, out: View, stream: int) -> None: ...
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
