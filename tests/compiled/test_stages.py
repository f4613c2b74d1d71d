"""Each stage of the compiler alone: what it changes in a program, which the validator then accepts."""

import numpy as np

from onnxloom.compiler.kernels import Kernel
from onnxloom.compiler.program import HostCall, Region
from onnxloom.compiler.stages.allocate import allocate
from onnxloom.compiler.stages.byte_tables import tabulate_bytes
from onnxloom.compiler.stages.donate import donate
from onnxloom.compiler.stages.fuse import fuse
from onnxloom.compiler.stages.hoist import hoist
from onnxloom.compiler.stages.layout import lay_out
from onnxloom.compiler.stages.partition import partition
from onnxloom.compiler.stages.rows import find_rows
from onnxloom.compiler.stages.schedule import schedule
from onnxloom.compiler.stages.split_reductions import split_reductions
from onnxloom.compiler.stages.tile import tile
from onnxloom.compiler.statements import Allocate, Measure, Tiled, While, Write
from onnxloom.executable.abi import LEAST_DIVIDED_WORK
from support.models import parse
from support.native import normal
from support.programs import applied, found, operators_of, program_before

LAYER = parse("g (float[N, 4] x) => (y) { p = MatMul(x, w) q = Add(p, b) y = Relu(q) }", w=normal(4, 3), b=normal(3))


def test_hoist_moves_only_what_no_turn_changes():
    model = parse("""g (float[4] x, float[4] w, int64 n) => (y) {
        y = Loop(n, , x) <body = b (int64 i, bool go, s) => (on, t) {
            on = Identity(go)
            scale = LayerNormalization(w, s)
            t = Mul(s, scale)
        }>
    }""")
    before = program_before(hoist, model)
    (old,), (new,) = found(before, While), found(applied(hoist, before), While)
    assert not old.preheader and {*new.preheader, *new.body} == set(old.body)
    # The mean and the variance of `w` are the same in every turn.
    assert sum(bool(write.reduced_axes) for write in new.preheader if isinstance(write, Write)) == 2
    assert not any(buffer.is_variable for statement in new.preheader for buffer in statement.reads())


def test_partition_makes_one_region_after_the_hosts_calls():
    model = parse("g (float[N] x, string[N] s) => (y, t, z) { y = Exp(x) t = StringConcat(s, s) z = Neg(x) }")
    before = program_before(partition, model)
    assert not found(before, Region)
    call, region = applied(partition, before).body
    assert isinstance(call, HostCall) and [port.name for port in region.outputs.values()] == ["y", "z"]


def test_find_rows_tells_independent_rows_from_mixed_ones():
    def row_symbol(axis):
        model = parse(f"g (float[N, 4] x) => (y) {{ y = Softmax <axis = {axis}> (x) }}")
        (region,) = applied(find_rows, program_before(find_rows, model)).body
        return region.row_symbol

    assert (row_symbol(1), row_symbol(0)) == ("n0", None)


def test_fuse_gives_a_product_its_epilogue():
    before = program_before(fuse, LAYER)
    assert [*map(operators_of, found(before, Write))] == [["MatMul"], ["Add"], ["Relu"]]
    assert [*map(operators_of, found(applied(fuse, before), Write))] == [["MatMul", "Add", "Relu"]]


def test_fuse_keeps_costly_work_that_is_read_many_times():
    model = parse("g (float[N, 64] x) => (y) { e = Erf(x) y = MatMul(e, w) }", w=normal(64, 64))
    assert [*map(operators_of, found(applied(fuse, program_before(fuse, model)), Write))] == [["Erf"], ["MatMul"]]


def test_split_reductions_leaves_a_sum_over_all_pairs_in_parts():
    model = parse(
        "g (float[N] x) => (y) { a = Unsqueeze(x, one) d = Sub(a, x) e = Abs(d) y = ReduceSum <keepdims = 0> (e) }",
        one=[1],
    )
    before = program_before(split_reductions, model)
    assert [len(write.reduced_axes) for write in found(before, Write)] == [2]
    assert [len(write.reduced_axes) for write in found(applied(split_reductions, before), Write)] == [1, 1]


def test_lay_out_writes_a_value_in_its_padded_place():
    model = parse(
        """g (float[1, 8, H, W] x) => (y, z) {
            a = Conv(x, w)
            y = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (a, v)
            z = Relu(a)
        }""",
        w=normal(8, 8, 1, 1),
        v=normal(8, 8, 3, 3),
    )

    def copies(program):
        return sum(write.value.op == "read" and write.target.hosts for write in found(program, Write))

    before = program_before(lay_out, model)
    # The feed is still copied, to put its channels innermost.
    assert (copies(before), copies(applied(lay_out, before))) == (2, 1)


def test_tabulate_bytes_computes_a_quantized_activation_256_times():
    model = parse(
        "g (uint8[N, 4096] x) => (y) { a = DequantizeLinear(x, s) b = Erf(a) c = Tanh(b) y = QuantizeLinear(c, s) }",
        s=np.float32(0.1),
    )
    table, lookup = found(applied(tabulate_bytes, program_before(tabulate_bytes, model)), Write)
    assert table.target.shape == (256,) and table.target in lookup.reads()
    assert [any(part.op == "erf" for part in write.parts) for write in (table, lookup)] == [True, False]


def test_tile_keeps_attentions_scores_inside_one_group():
    model = parse("g (float[1, 2, N, 64] x) => (y) { y = Attention <is_causal = 1> (x, x, x) }", 23)

    def squares(buffers):
        return [buffer for buffer in buffers if sum(not isinstance(size, int) for size in buffer.shape) == 2]

    before = program_before(tile, model)
    scores = squares(write.target for write in found(before, Write))
    (group,) = found(applied(tile, before), Tiled)
    assert scores and squares(group.passed) == scores and not squares([*group.reads(), *group.writes()])


def test_donate_aliases_only_the_outputs_that_were_named():
    model = parse("g (float[N] x, float[N] w) => (y, z) { y = Add(x, x) z = Neg(w) }")
    before = program_before(donate, model)
    before.donated = {"y": "x"}
    (region,) = applied(donate, before).body
    assert [region.inputs[given].name for given in region.aliases.values()] == ["x"]


def test_schedule_turns_every_nest_into_a_kernel():
    after = applied(schedule, program_before(schedule, LAYER))
    assert not found(after, Write) and [*map(operators_of, found(after, Kernel))] == [["MatMul", "Add", "Relu"]]


def four_bit_product():
    node = "com.microsoft.MatMulNBits <K = 576, N = 576, bits = 4, block_size = 32, accuracy_level = 4> (x, w, s)"
    weights = {"w": np.ones((576, 18, 16), np.uint8), "s": normal(576 * 18)}
    after = applied(
        schedule, program_before(schedule, parse(f"g (float[1, 576] x) => (y) {{ y = {node} }}", **weights))
    )
    return found(after, Kernel)[-1].calls[-1]


def test_schedule_keeps_the_terms_of_a_block_innermost():
    nest, _ = four_bit_product().loops
    assert nest.block_axes == list(nest.reduced_axes)[-len(nest.block_axes) :]


def test_schedule_lets_threads_share_the_weights_of_one_row():
    call = four_bit_product()
    assert call.divisible and call.work > LEAST_DIVIDED_WORK


def test_allocate_shares_slots_between_buffers_that_are_never_alive_together():
    chain = " ".join(f"h{n + 1} = MatMul(h{n}, w)" for n in range(6))
    model = parse(f"g (float[8, 8] h0) => (h6) {{ {chain} }}", w=normal(8, 8))
    (region,) = applied(allocate, program_before(allocate, model)).body
    assert len(region.slots) == 5 and len(set(region.slots.values())) == 2


def test_allocate_waits_for_a_size_that_comes_from_data():
    model = parse("g (float[N] x, bool[N] m) => (y) { y = Compress(x, m) }")
    (region,) = applied(allocate, program_before(allocate, model)).body
    assert [type(own) for own in region.body if isinstance(own, Measure | Allocate)] == [Measure, Allocate]


def test_tile_weighs_a_batch_whose_formula_has_no_value_for_small_sizes():
    # The windows of an image, as a Swin has them. Their length is a quotient by their number.
    model = parse(
        """g (float[N, 64] x, float[H] image) => (y) {
            height = Shape(image)
            count = Div(height, seven)
            extra = Mul(height, count)
            shape = Concat <axis = 0> (extra, rest)
            windows = Reshape <allowzero = 1> (x, shape)
            e = Erf(windows)
            y = MatMul(e, w)
        }""",
        seven=[7],
        rest=[-1, 64],
        w=normal(64, 64),
    )
    assert found(applied(tile, program_before(tile, model)), Write | Tiled)
