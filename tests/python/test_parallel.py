"""The parallel layers and experts, in several processes on this machine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import formats
import kachel
from models import torch

RANK = Path(__file__).with_name("parallel_rank.py")
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
SECONDS = 600


@pytest.mark.parametrize(
    ("backend", "world_size"),
    [("gloo", 2), ("gloo", 4), *(pytest.param("nccl", size, marks=pytest.mark.gpu) for size in (1, 2))],
)
def test_all_ranks_get_the_right_answer(tmp_path, backend, world_size):
    if backend == "nccl" and torch.cuda.device_count() < world_size:
        pytest.skip(f"needs {world_size} GPUs")
    logs, ranks = [tmp_path / f"rank{rank}.txt" for rank in range(world_size)], []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, RANK, backend, str(rank), str(world_size), tmp_path / "meeting-point"]
            with log.open("w") as output:
                ranks.append(subprocess.Popen(command, env=os.environ | ON_LOOPBACK, stdout=output, stderr=output))
        statuses = [rank.wait(SECONDS) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert statuses == [0] * world_size, "\n".join(log.read_text() for log in logs)


def test_a_process_group_is_needed():
    with pytest.raises(RuntimeError, match="init_process_group"):
        kachel.nn.RowParallelLinear(formats.make("int4").pack())
