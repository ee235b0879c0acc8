"""The emulator's reports and limits, on a few lines of PTX each."""

import struct

import pytest
import torch

import emulator

pytestmark = pytest.mark.emulated

# In the body, `at` is this thread's word of `tile`, `to` its word of the tensor, and `first` says
# whether it is in the first warp.
KERNEL = """.version 8.0
.target {target}
.extern .shared .align 16 .b8 tile[];
.entry tiny(.param .u64 tensor) {{
.reg .b32 thread, at, x, y, z, w; .reg .b64 to; .reg .pred first, p;
mov.u32 thread, %tid.x; setp.lt.u32 first, thread, 32;
ld.param.u64 to, [tensor]; mad.wide.u32 to, thread, 4, to; mad.lo.u32 at, thread, 4, tile;
{body}
}}"""
BODY_LINE = 8
EXCHANGE = "st.shared.b32 [at], thread; {} xor.b32 at, at, 128; ld.shared.b32 x, [at];"
STORE = "st.global.b32 [to], x;"


def run(body, target="sm_75", **launch):
    tensor = torch.zeros(64, dtype=torch.int32)
    ptx = KERNEL.format(target=target, body=body)
    launch = {"threads": 64, "shared_bytes": 256, **launch}
    emulator.launch_ptx(ptx, [struct.pack("P", tensor.data_ptr())], [tensor], **launch)
    return tensor


@pytest.mark.parametrize("order", emulator.ORDERS)
@pytest.mark.parametrize(
    ("body", "report"),
    [
        (EXCHANGE.format(""), "race: this write of shared memory meets a read by warp . at PTX"),
        ("st.shared.b32 [tile], thread;", "race: this write .* meets a write"),
        ("@first bar.sync 1, 64; @!first bar.sync 2, 64;", "deadlock"),
        ("@first bar.sync 1, 64; @!first bar.sync 1, 96;", "disagree on the thread count"),
        ("bar.sync 1, 48;", "whole warps"),
        ("bar.sync 16;", "no barrier 16"),
        ("ld.global.b32 x, [to+4];", "out-of-bounds 4-byte access to global"),
        ("st.global.b32 [to+-4], x;", "out-of-bounds 4-byte access to global"),
        ("ld.shared.b32 x, [at+4];", "out-of-bounds 4-byte access to shared"),
        ("st.shared.b32 [at+-4], x;", "out-of-bounds 4-byte access to shared"),
        ("ld.global.v2.b32 {x, y}, [to];", "misaligned 8-byte access to global"),
        ("ld.shared.v2.b32 {x, y}, [at];", "misaligned 8-byte access to shared"),
        ("cp.async.ca.shared.global [at], [to], 4; ld.shared.b32 x, [at];", "missing wait"),
        ("mbarrier.arrive.shared.b64 _, [tile];", "not initialized"),
        ("wgmma.fence.sync.aligned; setmaxnreg.dec.sync.aligned.u32 24;", "whole warpgroup"),
        ("brev.b32 x, thread;", "unknown instruction"),
        ("add.sat.s32 x, thread, 1;", "unknown instruction"),
    ],
)
def test_a_report_names_the_fault_kernel_block_thread_and_line(body, report, order):
    place = rf"in block \(0, 0, 0\), thread \d+, PTX line {BODY_LINE}: .*of kernel tiny"
    with pytest.raises(RuntimeError, match=f"(?s){report}.*{place}"):
        run(body, order=order)


def test_a_report_names_the_very_block_and_thread():
    body = "mov.u32 x, %ctaid.y; mad.wide.u32 to, x, 4, to;" + STORE
    with pytest.raises(RuntimeError, match=r"block \(0, 1, 0\), thread 63,"):
        run(body, grid=(1, 2, 1))


def test_an_unknown_instruction_is_refused_even_where_no_thread_goes():
    with pytest.raises(RuntimeError, match=f"unknown instruction\n.*line {BODY_LINE}: brev"):
        run("ret; brev.b32 x, thread;")


@pytest.mark.parametrize("order", emulator.ORDERS)
def test_a_barrier_orders_an_exchange(order):
    assert run(EXCHANGE.format("bar.sync 0;") + STORE, order=order).tolist() == [
        thread ^ 32 for thread in range(64)
    ]


@pytest.mark.parametrize("order", emulator.ORDERS)
def test_an_arrival_orders_only_what_came_before_it(order):
    write, arrive = "@first st.shared.b32 [at], thread;", "@first bar.arrive 3, 64;"
    read = "@first ret; bar.sync 3, 64; ld.shared.b32 x, [at+-128];" + STORE
    assert run(write + arrive + read, order=order)[32:].tolist() == list(range(32))
    with pytest.raises(RuntimeError, match="race"):
        run(arrive + write + read, order=order)


def test_warps_may_write_neighbouring_bytes_or_the_same_value():
    own_byte = "shr.u32 y, thread, 5; add.u32 at, y, tile; st.shared.b8 [at], y;"
    same = "st.shared.b16 [tile+2], 7; bar.sync 0; ld.shared.b32 x, [tile];"
    assert run(own_byte + same + STORE).unique().tolist() == [0x0007_0100]


@pytest.mark.parametrize("body", ["", "ld.shared.b32 x, [at];"], ids=["register", "shared"])
def test_what_nothing_wrote_reads_as_nan(body):
    unwritten = run(body + STORE)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        assert unwritten.view(dtype).isnan().all()


def test_warps_run_in_the_order_asked_for():
    last_writer = "shr.u32 x, thread, 5; ld.param.u64 to, [tensor];" + STORE
    assert run(last_writer, threads=1024, order="forward")[0] == 31
    assert run(last_writer, threads=1024, order="reverse")[0] == 0
    assert run(last_writer, threads=1024, order="random")[0] not in (0, 31)


@pytest.mark.parametrize(("architecture", "kib"), [(75, 64), (80, 163), (86, 99), (90, 227)])
def test_each_device_has_its_own_shared_memory_limit(architecture, kib):
    run("", architecture=architecture, shared_bytes=1024 * kib)
    with pytest.raises(RuntimeError, match=f"sm_{architecture} has {1024 * kib}"):
        run("", architecture=architecture, shared_bytes=1024 * kib + 1)


@pytest.mark.parametrize(
    ("launch", "report"),
    [
        ({"threads": 1025}, "invalid block"),
        ({"grid": (0, 1, 1)}, "invalid grid"),
        ({"grid": (1, 65536, 1)}, "invalid grid"),
        ({"target": "sm_80", "architecture": 75}, "sm_75 cannot run code for sm_80"),
        ({"target": "sm_90a", "architecture": 86}, "sm_86 cannot run code for sm_90a"),
    ],
)
def test_launches_that_the_driver_would_refuse(launch, report):
    with pytest.raises(RuntimeError, match=report):
        run("", **launch)


@pytest.mark.parametrize(
    ("change", "report"),
    [
        ({"base": 8}, "16-byte aligned"),
        ({"sizes": [64, 0]}, "sizes"),
        ({"sizes": [64, 2**32 + 1]}, "sizes"),
        ({"strides": [136]}, "strides"),
        ({"strides": [2**40]}, "strides"),
        ({"box": [64, 257]}, "from 1 to 256"),
        ({"box": [4, 8], "swizzle": 0}, "multiples of 16 bytes"),
        ({"box": [128, 8]}, "no wider than the swizzle"),
        ({"box": [32, 8]}, "not modelled"),
        ({"sizes": [64] * 6, "strides": [128] * 5, "box": [64] * 6}, "rank"),
    ],
)
def test_tensor_maps_that_the_encoder_would_refuse(change, report):
    valid = {"base": 16, "sizes": [64, 2**32], "strides": [128], "box": [64, 256], "swizzle": 3}
    assert len(emulator.load().tensor_map(*valid.values())) == 128
    with pytest.raises(RuntimeError, match=report):
        emulator.load().tensor_map(*(valid | change).values())


def counts(body):
    with emulator.counting() as launches:
        run(body, threads=32, shared_bytes=4096)
    return launches[0]


@pytest.mark.parametrize(
    ("load", "stride", "passes", "conflicts"),
    [
        ("ld.shared.b32 x", 0, 1, 0),
        ("ld.shared.b16 x", 2, 1, 0),
        ("ld.shared.b32 x", 4, 1, 0),
        ("ld.shared.b32 x", 8, 1, 1),
        ("ld.shared.b32 x", 128, 1, 31),
        ("ld.shared.v2.b32 {x, y}", 8, 2, 0),
        ("ld.shared.v4.b32 {x, y, z, w}", 32, 4, 4),
        ("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {x, y, z, w}", 16, 4, 0),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {x}", 128, 1, 7),
    ],
)
def test_bank_conflicts_are_counted(load, stride, passes, conflicts):
    found = counts(f"mad.lo.u32 at, thread, {stride}, tile; {load}, [at];")
    assert (found.shared_passes, found.bank_conflicts) == (passes, conflicts)


def test_global_bytes_are_counted_by_the_sector_and_the_fewest_by_the_byte():
    found = counts("ld.global.b8 x, [to]; ld.global.b8 x, [to];" + STORE)
    assert (found.global_bytes, found.fewest_global_bytes) == (3 * 128, 32 + 128)
    assert found.narrow_global_loads == 2


# Each thread stores its number as a float. Then one has TMA add `size` bytes of them, twice.
BULK_ADD = """cvt.rn.f32.u32 x, thread; st.shared.b32 [at], x; {fence} bar.sync 0;
setp.ne.u32 p, thread, 0; @p ret;
cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [to+16], [tile], {size};
cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [to+16], [tile], {size};
cp.async.bulk.commit_group; {wait} st.shared.b32 [tile+4], x;"""
SOUND = {"fence": "fence.proxy.async;", "size": 48, "wait": "cp.async.bulk.wait_group.read 0;"}


def test_tma_adds_a_run_of_floats():
    sums = run(BULK_ADD.format(**SOUND), "sm_90a").view(torch.float32)
    assert sums.tolist() == [0] * 4 + [2 * thread for thread in range(12)] + [0] * 48


@pytest.mark.parametrize(
    ("change", "report"),
    [
        ({"fence": ""}, "missing proxy fence"),
        ({"wait": ""}, "missing wait"),
        ({"size": 40}, "cannot have 40 bytes"),
        ({"size": 256}, "out-of-bounds 16-byte access to global"),
    ],
)
def test_faults_in_tmas_addition(change, report):
    with pytest.raises(RuntimeError, match=report):
        run(BULK_ADD.format(**SOUND | change), "sm_90a")
