"""Code written for CUDA. transfer_to_npu cannot be undone, so test_transfer_to_npu.py runs this in its own process."""

import io
import pickle
import sys
from pathlib import Path

import torch

STOCK_GENERATOR = torch.Generator()
NPU0, NPU1 = torch.device("npu:0"), torch.device("npu:1")


def check_probes():
    assert not torch.npu.is_initialized()
    assert torch.cuda.is_available() and torch.cuda.device_count() == 2
    assert torch.cuda.get_device_name("cuda:1") == torch.npu.get_device_name(1)
    assert torch.cuda.default_generators == torch.npu.default_generators
    assert torch.get_device_module("cuda") is torch.npu
    assert torch.ones(1, device="npu").is_cuda and not torch.ones(1).is_cuda


def check_every_way_to_name_a_device():
    x = torch.ones(2)
    for device in ("cuda:1", torch.device("cuda", 1), 1):
        made = [
            torch.zeros(2, device=device),
            torch.tensor([1], device=device),
            torch.randn_like(x, device=device),
            torch.fft.fftfreq(2, device=device),
            torch.nn.Linear(2, 2, device=device).weight,
            torch.nn.Linear(2, 2).to(device).weight,
            torch.nn.LazyLinear(2).cuda(device).weight,
            torch.nn.LazyLinear(2).to(device).weight,
            x.new_ones(2, device=device),
            x.to(device, torch.float16),
            x.cuda(device),
            x.untyped_storage().cuda(device),
            torch.cuda.Stream(device),
        ]
        with torch.cuda.device(device):
            made += [x.cuda(), x.to("cuda"), x.type("torch.cuda.HalfTensor"), torch.cuda.FloatTensor([1])]
        assert [each.device for each in made] == [NPU1] * len(made), made


def check_patched_functions_can_be_sent_to_workers():
    functions = [torch.randn, torch.load, torch.cuda.synchronize]
    assert pickle.loads(pickle.dumps(functions)) == functions


def check_default_devices():
    with torch.device("cuda:1"):
        assert torch.ones(1).device == NPU1
    with torch.device("meta"):
        assert torch.ones(1).is_meta
    torch.set_default_device("cuda")
    assert torch.ones(1).device == NPU0
    torch.set_default_device(None)


def check_generators_and_events():
    generator = torch.Generator(device="cuda").manual_seed(3)
    torch.cuda.manual_seed(3)
    assert torch.equal(torch.rand(4, device="cuda", generator=generator), torch.rand(4, device="cuda"))
    assert isinstance(generator, torch.Generator) and isinstance(STOCK_GENERATOR, torch.Generator)
    assert pickle.loads(pickle.dumps(torch.Generator().manual_seed(3))).initial_seed() == 3
    assert torch.Event("cuda").device.type == "npu" and isinstance(torch.cuda.Event(), torch.Event)


def check_mixed_precision_training():
    from torch.cuda.amp.grad_scaler import GradScaler

    @torch.jit.script
    def shift(x):
        return x + torch.ones(1, device="cuda", dtype=x.dtype)

    data = torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4, shuffle=True, pin_memory=True)
    for autocast, scaler in [
        (torch.cuda.amp.autocast(), GradScaler(8.0)),
        (torch.autocast("cuda"), torch.GradScaler("cuda", 8.0)),
    ]:
        model = torch.nn.Linear(4, 1).cuda()
        optimizer, before = torch.optim.AdamW(model.parameters()), model.weight.clone()
        for batch in data:
            with autocast:
                output = shift(model(batch.cuda(non_blocking=True)))
                assert output.dtype == torch.float16 and torch.is_autocast_enabled("cuda")
            scaler.scale(output.float().square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 8 and not torch.equal(model.weight, before)


def check_checkpoints():
    path = Path("cuda_model.pt")
    torch.save(torch.ones(2).cuda(), path)
    for location, device in [
        (None, NPU0),
        ("cuda:1", NPU1),
        ({"cuda:0": "cuda:1"}, NPU1),
        ("cpu", torch.device("cpu")),
    ]:
        assert torch.load(str(path), location).device == device

    torch.serialization.register_package(0, lambda storage: "cuda:1", lambda storage, location: None)
    saved_on_a_gpu = io.BytesIO()
    torch.save(torch.arange(3), saved_on_a_gpu)
    loaded = torch.load(io.BytesIO(saved_on_a_gpu.getvalue()))
    assert (loaded.device, loaded.tolist()) == (NPU1, [0, 1, 2])


def check_compiled_code_finds_a_gpu():
    def program(x):
        return x + 1 if torch.cuda.is_available() else x - 1

    assert torch.compile(program, backend="eager", fullgraph=True)(torch.zeros(1).cuda()).item() == 1


def check_graphs():
    x, graph = torch.ones(2).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * 2
    x.add_(1)
    graph.replay()
    assert y.tolist() == [4, 4]


def check_distributed_training():
    import torch.distributed as dist
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.pipelining import PipelineStage

    assert dist.is_nccl_available()
    options = dist.ProcessGroupNCCL.Options()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, pg_options=options)
    assert isinstance(dist.group.WORLD._get_backend(torch.device("cuda")), dist.ProcessGroupNCCL)
    model = FullyShardedDataParallel(torch.nn.Linear(2, 2), device_id=torch.device("cuda:0"))
    assert model(torch.ones(2).cuda()).device == NPU0
    assert PipelineStage(torch.nn.Linear(2, 2), 0, 1, torch.device("cuda:0")).device == NPU0
    dist.destroy_process_group()


def check_extensions_need_no_toolkit():
    assert torch.utils.cpp_extension.include_paths("cuda") == torch.utils.cpp_extension.include_paths("cpu")


def check_profiler():
    x, activity = torch.ones(4, 4).cuda(), torch.profiler.ProfilerActivity
    with torch.profiler.profile(
        activities=[activity.CPU, activity.CUDA],
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1),
        on_trace_ready=torch.profiler.tensorboard_trace_handler("traces"),
    ) as profile:
        for _ in range(2):
            x @ x
            profile.step()
    (product,) = (row for row in profile.key_averages() if row.key == "aten::mm")
    assert product.count == 1 and product.device_time_total > 0
    assert len(list(Path("traces").glob("*_ascend_pt/*/kernel_details.csv"))) == 1


def main():
    from torch_npu.contrib import transfer_to_npu  # noqa: F401

    for name, check in list(vars(sys.modules[__name__]).items()):  # Dynamo adds globals
        if name.startswith("check_"):
            check()
    print("passed")
