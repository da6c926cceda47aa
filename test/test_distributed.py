"""Two gloo processes on loopback, which run each check in turn."""

import copy
import datetime
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader

import torch_ragged as nested
from torch_ragged.data import collate
from torch_ragged.distributed import all_gather, all_to_all

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def items_of(rank, empty=None):
    lengths = [] if rank == empty else [[3, 0, 2], [1, 4]][rank]
    return [(torch.arange(n * 4.0).view(n, 4) / 7 + rank).sin().requires_grad_() for n in lengths]


def check_all_gather(rank):
    for empty in (None, 1):
        own = items_of(rank, empty)
        gathered = all_gather(nested.as_nested_tensor(own, jagged_dim=1))
        assert_close(list(gathered.unbind()), items_of(0, empty) + items_of(1, empty))
        (gathered * (rank + 1)).sum().backward()
        assert all(torch.equal(item.grad, torch.full_like(item, 3)) for item in own)
    flags = all_gather(nested.nested_tensor([torch.ones(2, rank + 1, dtype=torch.bool)], jagged_dim=2))
    assert flags.shape == (2, 2, 2) and flags.lengths().tolist() == [1, 2]


def check_accelerate_gathers_for_metrics(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    accelerator, samples = Accelerator(cpu=True), [list(range(n)) for n in (3, 0, 2, 1, 4)]
    loader = accelerator.prepare(DataLoader(samples, 2, collate_fn=collate))
    assert accelerator.num_processes == 2
    assert [ids for batch in loader for ids in accelerator.gather_for_metrics(batch).tolist()] == samples
    batch = collate(samples)
    with pytest.raises(TypeError, match="needs equal sizes on all ranks"):
        vars(dist).get("all_gather_single", dist.all_gather_into_tensor)(torch.empty(2 * batch.numel()), batch)


def check_all_to_all(rank):
    own = items_of(rank)
    received, counts = all_to_all(nested.as_nested_tensor(own), [[1, 2], [0, 2]][rank])
    assert counts == [[1, 0], [2, 2]][rank]
    assert_close(list(received.unbind()), [items_of(0)[:1], items_of(0)[1:] + items_of(1)][rank])
    back, _ = all_to_all(received * (rank + 2), counts)
    back.sum().backward()
    factors = [[2, 3, 3], [3, 3]][rank]
    assert_close([item.grad for item in own], [torch.full_like(item, f) for item, f in zip(own, factors, strict=True)])
    nothing, counts = all_to_all(nested.as_nested_tensor(items_of(rank, 1)), [[3, 0], [0, 0]][rank])
    nothing.sum().backward()
    assert nothing.shape == [(3, 3, 4), (0, 0, 4)][rank]


def check_faults_raise_on_all_ranks(rank):
    with pytest.raises(ValueError, match="on rank 1, counts must"):
        all_to_all(nested.as_nested_tensor(items_of(rank)), [1, 2])
    with pytest.raises(ValueError, match="differ in dtype"):
        all_gather(nested.nested_tensor([torch.ones(2, rank + 1)]))


class Model(nn.Module):
    def __init__(self, unused):
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True) for _ in range(2))
        self.head, self.unused = nn.Linear(4, 3), nn.Linear(2, 2) if unused else None

    def forward(self, x):
        for layer in self.layers:
            x = layer(x, is_causal=True)
        return self.head(x)


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def check_gradients_equal_those_of_one_process(rank):
    for unused, wrap in [
        (False, DistributedDataParallel),
        (True, lambda model: DistributedDataParallel(model, find_unused_parameters=True)),
        (False, sharded),
    ]:
        torch.manual_seed(0)
        alone = Model(unused)
        model = wrap(copy.deepcopy(alone))
        for _ in range(2):
            everything, own = items_of(0) + items_of(1), items_of(rank)
            alone(nested.as_nested_tensor(everything)).sin().sum().backward()
            (2 * model(nested.as_nested_tensor(own)).sin().sum()).backward()
            assert_close([x.grad / 2 for x in own], [x.grad for x in everything[3 * rank :][: len(own)]])
        for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
            assert_close(ours.grad.full_tensor() if wrap is sharded else ours.grad, expected.grad, atol=1e-4, rtol=1e-4)


def run_rank(rank, store):
    os.environ.update(LOOPBACK)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), 2, rank)
    check_all_gather(rank)
    check_all_to_all(rank)
    check_faults_raise_on_all_ranks(rank)
    check_gradients_equal_those_of_one_process(rank)
    check_accelerate_gathers_for_metrics(rank)
    dist.barrier()
    dist.destroy_process_group()


def test_two_processes(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), 2)


@pytest.mark.large
def test_the_example_resumes_to_the_same_weights(tmp_path):
    def train(folder, steps):
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
        ]
        script = Path(__file__).parents[1] / "docs/examples/distributed_training.py"
        subprocess.run(
            [*launcher, script, tmp_path / folder, f"--steps={steps}"],
            env=os.environ | LOOPBACK,
            check=True,
            timeout=300,
        )
        return torch.load(tmp_path / folder / "checkpoint.pt")

    whole, first = train("whole", 6), train("resumed", 3)
    assert (first["step"], whole["step"]) == (3, 6)
    assert_close(train("resumed", 6)["model"], whole["model"])
