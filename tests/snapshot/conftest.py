import pytest

from harness import PEER_TORCH, need_torch


@pytest.fixture(autouse=True)
def _torch(box):
    need_torch(PEER_TORCH)
    box.env |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
