"""The usual ways to get streams wrong, each beside its cure."""

import inspect
import threading

import pytest
import torch
from torch.npu import Event, Stream, current_stream, stream

import torch_npu
from torch_npu import check


def racing(rule="stream-race"):
    return pytest.raises(RuntimeError, match=f"would race.*{rule}")


def settled(*shape, device="npu"):
    """A blocking copy leaves nothing in flight."""
    return torch.ones(shape).to(device)


ORDERINGS = {
    "wait_stream": lambda side: side.wait_stream(current_stream()),
    "wait_event": lambda side: side.wait_event(current_stream().record_event()),
    "generic event": lambda side: side.wait_event(torch.accelerator.current_stream().record_event()),
    "through a third": lambda side: ((third := Stream()).wait_stream(current_stream()), side.wait_stream(third)),
    "device": lambda side: torch.npu.synchronize(),
    "stream": lambda side: current_stream().synchronize(),
    "event": lambda side: current_stream().record_event().synchronize(),
    "query": lambda side: any(iter(current_stream().record_event().query, None)),
    "item": lambda side: torch.ones(1, device="npu").item(),
    "download": lambda side: torch.ones(1, device="npu").cpu(),
    "upload": lambda side: torch.ones(1).npu(),
    "pageable upload": lambda side: torch.ones(1).npu(non_blocking=True),
    "nonzero": lambda side: torch.ones(1, device="npu").nonzero(),
    "empty_cache": lambda side: torch.npu.empty_cache(),
}
NON_ORDERINGS = {
    "nothing": lambda side: None,
    "the wrong way": lambda side: current_stream().wait_stream(side),
    "an unrecorded event": lambda side: side.wait_event(Event()),
    "the other stream": lambda side: side.synchronize(),
    "the other device": lambda side: torch.npu.synchronize(1),
    "pinned upload": lambda side: torch.ones(1).pin_memory().npu(non_blocking=True),
}


@pytest.mark.parametrize("order", ORDERINGS.values(), ids=ORDERINGS)
def test_ordered(order):
    side, x = Stream(), torch.full((4,), 3.0, device="npu")
    order(side)
    with stream(side):
        assert (x * 2).tolist() == [6] * 4
    assert check.findings() == []


@pytest.mark.parametrize("order", NON_ORDERINGS.values(), ids=NON_ORDERINGS)
def test_unordered(order):
    side, x = Stream(), torch.full((4,), 3.0, device="npu")
    order(side)
    with stream(side), racing():
        x * 2


def test_both_accesses_are_reported_and_nothing_is_written():
    side, x = Stream(), settled(4)
    line = inspect.currentframe().f_lineno
    x.neg()
    with stream(side), racing() as raised:
        x.add_(1)
    (found,) = check.findings()
    assert (found.kind, found.operator, found.argument) == ("race", "aten::add_", "self")
    assert (found.file, found.line, found.other_file, found.other_line) == (__file__, line + 3, __file__, line + 1)
    assert all(part in str(raised.value) for part in ("aten::neg", f":{line + 1}", f":{line + 3}", "default stream"))
    assert x.tolist() == [1] * 4


def test_an_event_covers_only_what_came_before_it():
    side, x, y = Stream(), settled(4), settled(4)
    x.add_(1)
    side.wait_event(current_stream().record_event())
    y.add_(1)
    with stream(side):
        x.add_(1)
        with racing():
            y.add_(1)


def test_reads_do_not_race_each_other():
    side, x = Stream(), settled(4)
    x.sum()
    with stream(side):
        x.sum()
    assert check.findings() == []


def test_lists_and_resized_outputs_count():
    side, xs, out = Stream(), [settled(2), settled(2)], torch.empty(0, device="npu")
    torch.cat(xs, out=out)
    with stream(side):
        with racing():
            xs[1].zero_()
        with racing():
            out.sum()


def test_the_first_of_many_rows_is_remembered():
    side, x = Stream(), settled(500, 4)
    for row in x:
        row.zero_()
    with stream(side), racing():
        x[0].sum()


def test_indexed_writes_meet_only_accesses_to_the_whole():
    side, x, low, high = Stream(), settled(8), torch.tensor([0, 1]).npu(), torch.tensor([6, 7]).npu()
    x.scatter_(0, low, 2)
    with stream(side):
        x.scatter_(0, high, 3)
        x[4:].sum()
        with racing():
            x.sum()


def test_batch_norm_writes_its_statistics_only_in_training():
    side, norm, x = Stream(), torch.nn.BatchNorm1d(3).npu().eval(), settled(4, 3)
    norm(x)
    with stream(side):
        norm(x)
        with racing():
            norm.train()(x)


def test_a_copy_between_devices_orders_their_current_streams():
    x = torch.full((4,), 2.0, device="npu:0")
    y = x.to("npu:1", non_blocking=True) + 1
    x.zero_()
    assert y.tolist() == [3] * 4
    y.add_(1)
    with stream(Stream(1)), racing():
        y.to("npu:0")


def test_threads_have_their_own_current_streams():
    x, errors = torch.ones(4, device="npu"), []

    def work():
        with stream(Stream()), racing() as raised:
            x.sum()
        errors.append(raised.value)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert len(errors) == 1


def test_work_done_while_checks_are_off_is_taken_as_finished():
    x = torch.ones(4, device="npu")
    with check.mode("off"):
        x.sum().item()
    with stream(Stream()):
        x.zero_()
    assert check.findings() == []


class TestReuse:
    @staticmethod
    def use_on_a_side_stream():
        side, x = Stream(), torch.ones(1000, device="npu")
        side.wait_stream(current_stream())
        with stream(side):
            total = x.sum()
        return side, x, total

    def test_without_record_stream(self):
        _, x, _total = self.use_on_a_side_stream()
        del x
        with racing("stream-reuse"):
            torch.zeros(1000, device="npu")
        torch.zeros(1000, device="npu")

    def test_by_the_result_of_an_operator(self):
        other = settled(1000)
        _, x, _total = self.use_on_a_side_stream()
        del x
        with racing("stream-reuse"):
            other + 1

    @pytest.mark.parametrize("cure", ["record_stream", "wait before", "wait after", "synchronize", "larger"])
    def test_cured(self, cure):
        side, x, _total = self.use_on_a_side_stream()
        if cure == "record_stream":
            x.record_stream(side)
        if cure == "wait before":
            current_stream().wait_stream(side)
        del x
        if cure == "wait after":
            current_stream().wait_stream(side)
        if cure == "synchronize":
            side.synchronize()
        torch.zeros(2000 if cure == "larger" else 1000, device="npu")
        assert check.findings() == []

    def test_after_erase_stream(self):
        side, x, _total = self.use_on_a_side_stream()
        x.record_stream(side)
        torch_npu.erase_stream(x, side)
        del x
        with racing("stream-reuse"):
            torch.zeros(1000, device="npu")

    @pytest.mark.parametrize("recorded", [True, False])
    def test_a_prefetcher(self, recorded):
        side, weight = Stream(), settled(8)

        def epoch():
            for host in [torch.ones(8).pin_memory() for _ in range(3)]:
                with stream(side):
                    batch = host.npu(non_blocking=True)
                current_stream().wait_stream(side)
                if recorded:
                    batch.record_stream(current_stream())
                weight.add_(batch)

        if recorded:
            epoch()
            assert weight.tolist() == [4] * 8
        else:
            with racing("stream-reuse"):
                epoch()


class TestAutograd:
    def test_orders_the_streams_of_its_own_nodes(self):
        side, weight = Stream(), settled(8, 8).requires_grad_()
        for _ in range(3):
            hidden = weight @ weight
            side.wait_stream(current_stream())
            with stream(side):
                hidden.record_stream(side)
                out = hidden.relu()
            current_stream().wait_stream(side)
            out.record_stream(current_stream())
            out.sum().backward()
            with torch.no_grad():
                weight -= 0 * weight.grad
        assert weight.grad.tolist() == [[48] * 8] * 8
        assert check.findings() == []

    def test_a_gradient_needs_a_wait_for_the_stream_that_called_backward(self):
        side, weight = Stream(), settled(4).requires_grad_()
        with stream(side):
            line = inspect.currentframe().f_lineno
            (weight * 3).square().sum().backward()
        with racing():
            weight.grad.sum()
        assert [(found.other_file, found.other_line) for found in check.findings()] == [(__file__, line + 1)]
        current_stream().wait_stream(side)
        assert weight.grad.sum().item() == 72


class TestHostBuffers:
    TOUCHES = (
        lambda host: host.sum(),
        lambda host: host + 1,
        lambda host: host[1].item(),
        lambda host: host.view(2, 2).t().contiguous(),
        lambda host: host.detach().clone(),
        lambda host: torch.cat([torch.ones(1), host]),
        lambda host: host.tolist(),
        lambda host: host.numpy(),
    )

    @pytest.mark.parametrize("touch", TOUCHES)
    def test_reading_a_download(self, touch):
        host = settled(4).to("cpu", non_blocking=True)
        with racing("host-race"):
            touch(host)
        torch.npu.synchronize()
        torch.testing.assert_close(touch(host), touch(torch.ones(4)))

    @pytest.mark.parametrize("write", [torch.Tensor.zero_, torch.Tensor.normal_, lambda host: host.copy_(host + 1)])
    def test_writing_an_upload(self, write):
        host = torch.ones(4).pin_memory()
        device = host.npu(non_blocking=True)
        assert host.sum() == 4
        with racing("host-race"):
            write(host)
        assert host.tolist() == device.tolist() == [1] * 4
        write(host)

    def test_the_other_half_of_a_double_buffer_is_free(self):
        host = torch.ones(2, 4).pin_memory()
        host[0].npu(non_blocking=True)
        host[1].zero_()
        with racing("host-race"):
            host[0, 3] = 0

    def test_two_streams_on_one_buffer(self):
        host = settled(4).to("cpu", non_blocking=True)
        with stream(Stream()), racing():
            host.npu()

    def test_freed_memory_is_not_watched(self):
        for _ in range(3):
            torch.empty(4, pin_memory=True).fill_(1).npu(non_blocking=True)
        assert check.findings() == []

    def test_a_watched_tensor_is_otherwise_ordinary(self):
        host, plain = settled(4).to("cpu", non_blocking=True), torch.ones(4)
        assert host.is_pinned() and host.new_tensor([2]).tolist() == [2] and isinstance(host, torch.FloatTensor)
        assert torch.zeros_like(host[1:]).tolist() == [0] * 3
        torch.npu.synchronize()
        assert torch.equal(host, plain)
        assert torch._C._dispatch_keys(host) == torch._C._dispatch_keys(plain)


def test_the_first_second_stream_of_a_process_races_with_what_came_before(run_python):
    program = """
        import torch, torch_npu
        x, y, z = (torch.ones(8).npu() for _ in range(3))
        x.neg_()
        y.neg()
        z.neg_()
        event = torch.npu.current_stream().record_event()
        z[:2].neg_()
        with torch.npu.stream(torch.npu.Stream()):
            x.neg()
            y.neg()
            y.neg_()
            event.wait()
            z[2:].neg()
            z[:2].neg()
        print([(found.line, found.other_line) for found in torch_npu.check.findings()])
    """
    assert run_python(program) == "[(10, 4), (12, 5), (15, 8)]"
