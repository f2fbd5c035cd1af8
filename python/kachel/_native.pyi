from collections.abc import Callable, Sequence
import enum
from typing import Annotated, Any

import torch

version: str = "0.2.0"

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

    geglu_tanh = 6

    swiglu_oai = 7

class View:
    def __init__(
        self, array: object, address: int, type: Type, device: int, shape: Sequence[int], strides: Sequence[int] | None
    ) -> None: ...
    @staticmethod
    def from_dlpack(array: object, capsule: object, type: Type) -> View: ...
    @property
    def array(self) -> Any: ...
    @property
    def address(self) -> int: ...
    @property
    def type(self) -> Type: ...
    @property
    def device(self) -> int: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def collapses(self) -> bool: ...

class Format(enum.Enum):
    bf16 = 0

    fp16 = 1

    int4 = 2

    fp8 = 3

    bf8 = 4

    int8 = 5

    mxfp4 = 6

    nvfp4 = 7

class WeightInfo:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def format(self) -> Format: ...
    @property
    def group_size(self) -> int: ...
    @property
    def group_rows(self) -> int: ...
    @property
    def scale_rows(self) -> int: ...
    @property
    def scale_cols(self) -> int: ...
    @property
    def scale_type(self) -> Type: ...
    @property
    def has_zeros(self) -> bool: ...
    @property
    def sparse(self) -> bool: ...
    @property
    def gated(self) -> bool: ...
    @property
    def two_level(self) -> bool: ...

class Weight:
    @property
    def info(self) -> WeightInfo: ...
    @property
    def device(self) -> int: ...
    @property
    def captured(self) -> bool: ...
    @property
    def allocation(self, /) -> View: ...
    @property
    def packed_k(self) -> int: ...
    @property
    def columns_offset(self) -> int | None: ...
    def dequantize(self, out: View, first_col: int, stream: int) -> None: ...
    def group_index(self) -> bytes: ...
    def memory_as_tensor(self) -> Annotated[torch.Tensor, dict(dtype="uint8")]: ...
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
        allocate: object,
    ) -> None: ...
    def to(self, device: int, allocate: object) -> Weight: ...

def stack(weights: Sequence[Weight], stream: int, allocate: object) -> Weight: ...
def concat(weights: Sequence[Weight], gated: bool, stream: int, allocate: object) -> Weight: ...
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
    symmetric: bool,
    activations: Type | None,
    stream: int,
    allocate: object,
) -> Weight: ...
def weight_info(format: Format, shape: Sequence[int], gated: bool, two_level: bool) -> WeightInfo: ...
def layout_of(weight: Weight) -> str:
    """
    Two weights of one format, shape and gating have the same text if a product reads their bytes alike.
    """

def weight_at(memory: View, like: Weight, stream: int) -> Weight:
    """
    The weight in a copy of the bytes of `like`, or of another with its layout. It serves only products.
    """

class Parameter:
    @property
    def name(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def role(self) -> str:
        """An "output" may be given as out, and a "result" is never passed."""

    @property
    def is_optional(self) -> bool: ...

class Operator:
    @property
    def name(self) -> str: ...
    @property
    def parameters(self) -> list[Parameter]: ...
    def new_results(self, arguments: tuple) -> list[tuple[Type, list[Any], tuple[int, ...]]]:
        """
        Checks a call whose arrays are Views, and gives the type, the shape and the order in memory of each result that it allocates. A shape is made of the entries of each `view.array.shape`, which may be symbolic.
        """

    def sample(self, seed: int, like: object, large: bool = False, small_integers: bool = False) -> list[Any]:
        """
        Draws the arguments of a call, with arrays of the framework and the device of `like`. A weight comes as its WeightInfo, for the caller to pack.
        """

    def find_fault(self, arguments: tuple, results: list[Any], exact: bool = False) -> str:
        """
        Holds a flat list of the results of a call without out against the fp64 reference. Names the first wrong element, or returns an empty string. An array that the call updates counts as a result, and `arguments` has its old values.
        """

    def launches(self, arguments: tuple) -> int:
        """How many kernels the call launches, with no arrays staged."""

    def work(self, arguments: tuple) -> tuple[float, float]:
        """The call's arithmetic operations, and the bytes that it must move."""

def operators() -> list[Operator]: ...
def run(operator: Operator, arguments: tuple, config: str) -> Any:
    """
    Runs an operator on one argument for each of its parameters, and returns its results.
    """

def warm_up_calls(calls: Callable[[], object]) -> int:
    """
    Makes each operator that `calls` runs compile its kernels in place of running, and counts those.
    """

class CompileError(RuntimeError):
    pass

class Finding(RuntimeError):
    pass

debug_build_folder: str = "/kachel-debug-build/"

def device_of(name: str, array: object) -> int: ...

class OwnKernel:
    def __init__(self, symbol: str, text: str, names: Sequence[str]) -> None: ...
    def operator_on(self, device: int) -> Operator: ...
    def resources(self, gpu: str) -> tuple[int, int, int, list[str]]: ...

def allocate(size: int, device: int) -> tuple[object, int]: ...
def upload(to: View, host_address: int, size: int, stream: int) -> None: ...
def download(host_address: int, source: View, size: int, stream: int) -> None: ...
def synchronize(device: int) -> None: ...
def use_amd_gpus() -> None: ...
def add_nvrtc_folder(folder: bytes) -> None: ...
