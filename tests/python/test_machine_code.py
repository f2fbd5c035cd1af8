"""Faults that ptxas lets through or makes, and that the simulator cannot see. So this reads the machine code."""

import re
import shutil
import subprocess
import sysconfig

import pytest

KACHEL = shutil.which("kachel", path=sysconfig.get_path("scripts")) or shutil.which("kachel")
NVDISASM = shutil.which("nvdisasm")
WRITES_NO_REGISTER = re.compile(r"ST|BAR|ISETP|FSETP|R2UR|WARPSYNC|RET")
MOST_GROUPS = 4


def parse(listing):
    instructions, labels = [], {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(instructions)
        elif found := re.match(r"\s*/\*[0-9a-f]+\*/\s+(@\S+ )?(.*?)\s*;", line):
            instructions.append((bool(found[1]), found[2]))
    return instructions, labels


def written_by(text):
    operation = text.split()[0]
    found = re.match(r"\S+ (?:P\w+, )?R(\d+)", text)
    if not found or WRITES_NO_REGISTER.match(operation):
        return set()
    width = 4 if re.search(r"\.128|88\.4", operation) else 2 if re.search(r"\.64|WIDE|CS2R", operation) else 1
    return set(range(int(found[1]), int(found[1]) + width))


def after(text, groups):
    """The A registers of each unfinished group of wgmmas. The last group is the one that is not yet committed."""
    if "GMMA" in text:
        if found := re.match(r"\S+ R\d+, R(\d+)", text):
            groups = (*groups[:-1], groups[-1] | frozenset(range(int(found[1]), int(found[1]) + 4)))
        return (*groups, frozenset())[-MOST_GROUPS:] if "gsb0" in text else groups
    if text.startswith("WARPGROUP.DEPBAR"):
        return groups[-1 - int(text.split()[-1], 16) :]
    return groups


def clobbers(listing):
    """Follows every path through the code."""
    instructions, labels = parse(listing)
    found, seen, open_paths = set(), set(), [(0, (frozenset(),))]
    while open_paths:
        index, groups = state = open_paths.pop()
        if state in seen or index == len(instructions):
            continue
        seen.add(state)
        predicated, text = instructions[index]
        if "GMMA" not in text and written_by(text) & frozenset().union(*groups):
            found.add(text)
        groups = after(text, groups)
        if branch := re.match(r"BRA.*\((\.L_\w+)\)", text):
            open_paths.append((labels[branch[1]], groups))
        if predicated or not re.match(r"EXIT|BRA `", text):
            open_paths.append((index + 1, groups))
    return found


@pytest.mark.parametrize(("in_flight", "expected"), [(1, {"LDG.E.128 R36, [R2.64]"}), (0, set())])
def test_the_reader_finds_a_planted_fault(in_flight, expected):
    listing = f"""
.L_x_0:
        /*0000*/ HGMMA.64x16x16.F32.BF16 R24, R36, gdesc[UR8], R24, gsb0 ;
        /*0010*/ WARPGROUP.DEPBAR.LE gsb0, {in_flight:#x} ;
        /*0020*/ @P2 LDG.E.128 R36, [R2.64] ;
        /*0030*/ @P1 BRA `(.L_x_0) ;
        /*0040*/ EXIT ;"""
    assert clobbers(listing) == expected


def listing_of(tmp_path, problem, output="kernel.cubin"):
    if not (KACHEL and NVDISASM):
        pytest.skip("needs the kachel command and nvdisasm")
    made = subprocess.run(
        [KACHEL, "compile", *problem, "--arch", "sm_90a", "-o", tmp_path / output],
        capture_output=True,
        text=True,
        check=False,
    )
    if "NVRTC" in made.stderr or "number of registers" in made.stderr:
        pytest.skip(made.stderr)
    assert made.returncode == 0, made.stderr
    # A call can have a second kernel, which merges the first one's parts and is much the smaller.
    cubin = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    return subprocess.run([NVDISASM, "-c", cubin], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("weights", "scale_type"), [("bf16", None), ("int4", None), ("int4", "fp16"), ("int4", "fp32")]
)
@pytest.mark.parametrize("tile", ["16x64x64", "64x128x128", "256x128x64"])
def test_nothing_overwrites_an_operand_of_a_running_wgmma(tmp_path, weights, scale_type, tile):
    config = f"unstable.loop=specialised,tile={tile}"
    problem = ["-m", "256", "-n", "4000", "-k", "4000", "--b", weights, "--preshuffle"]
    if scale_type:
        problem += ["--scale-type", scale_type]
        config += ",unstable.scaling=fine"
    listing = listing_of(tmp_path, [*problem, "--set", config])
    assert "HGMMA" in listing
    assert clobbers(listing) == set()


@pytest.mark.parametrize("size", [128, 256])
def test_the_next_weights_of_attention_leave_those_of_the_running_product_alone(tmp_path, size):
    listing = listing_of(tmp_path, ["attention", *(f"--{name}=bf16:1x1024x8x{size}" for name in "qkv")], ".")
    assert "HGMMA" in listing
    assert clobbers(listing) == set()


@pytest.mark.parametrize("weights", ["nvfp4", "int4", "fp8"])
def test_every_descriptor_is_an_aligned_pair_of_registers(tmp_path, weights):
    """ptxas can give a cp.async with a hint for the L2 an odd one, which the GPU takes for an illegal instruction."""
    config = "tile=8x16x512,wave_groups=1,unstable.k_groups=1"
    problem = ["-m", "5", "-n", "70", "-k", "1168", "--b", weights, "--preshuffle"]
    listing = listing_of(tmp_path, [*problem, "--set", f"{config},unstable.may_spill=1"])
    assert "LDGSTS" in listing
    assert {int(first) % 2 for first in re.findall(r"\bdesc\[UR(\d+)\]", listing)} == {0}
