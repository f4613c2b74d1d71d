"""An npm package gives what a session gives, in Node and in a browser."""

import re
import runpy
import shlex
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import onnxloom
from onnxloom.cli.main import build_app
from support.browser import CHROMIUM, Browser
from support.cases import CASES, data_sets, feeds_of
from support.forests import random_forest
from support.models import assert_same, parse
from support.native import normal
from support.shipped import BRANCH_IN_LOOP
from support.web import NODE, answers_in_node, in_node, installed_package, served, unpacked

pytestmark = [pytest.mark.elsewhere, pytest.mark.skipif(not NODE, reason="Node is not installed")]
ROOT = Path(__file__).parents[2]
WEIGHTS = normal(64, 48)


def check_in_node(model, all_feeds, folder):
    installed_package(model, folder)
    session = onnxloom.InferenceSession(model, engine="numpy", zipmap=False)
    expected = [session.run(None, feeds) for feeds in all_feeds]
    assert_same(answers_in_node(folder, all_feeds * 2), expected * 2, 1e-4, 1e-4)


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    """The folder of a project that has installed a small model."""
    text = """g (float[N, 64] x, int64[M] i, int64[1] size) => (y, z, many) {
        y = MatMul(x, w) [pick] z = Gather(x, i) noise = ConstantOfShape(size) many = CumSum(noise, zero)
    }"""
    folder = tmp_path_factory.mktemp("layer")
    installed_package(parse(text, w=WEIGHTS, zero=np.int64(0)), folder, target="relaxed")
    return folder


FEEDS = """
const feeds = {
  x: new Tensor(new Float32Array(128).fill(1), [2, 64]), i: new Tensor("int64", [1]), size: new Tensor("int64", [3]),
};
"""


@pytest.mark.parametrize("name", ["columns_onehot_logreg", "torch_cnn_dynamo", "quantized_mlp_dynamic"])
def test_exports(name, tmp_path):
    model = onnx.load((case := CASES / "exports" / name) / "model.onnx")
    all_feeds = [feeds_of(model, inputs) for inputs, _ in data_sets(case)]
    # JSON has no NaN.
    all_feeds = [{key: np.nan_to_num(x) for key, x in feeds.items()} for feeds in all_feeds]
    check_in_node(model, all_feeds, tmp_path)


def test_a_forest_in_blocks_and_row_by_row(tmp_path):
    forest = random_forest(1, size=(4, 20, 0), aggregate="SUM", op_type="TreeEnsembleRegressor", dtype=np.float32)
    check_in_node(forest.model(), [{"X": normal(rows, forest.n_features)} for rows in (600, 1, 0)], tmp_path)


def test_a_depthwise_convolution(tmp_path):
    text = "g (float[1, 16, 20, 20] x) => (y) { y = Conv <group = 16, pads = [1, 1, 1, 1]> (x, w) }"
    check_in_node(parse(text, w=normal(16, 1, 3, 3)), [{"x": normal(1, 16, 20, 20)}], tmp_path)


def test_attention_with_one_query_or_many(tmp_path):
    text = "g (float[1, 3, S, 34] q, float[1, 1, T, 34] k, float[1, 1, T, 34] v) => (y) { y = Attention(q, k, v) }"
    all_feeds = [
        {"q": normal(1, 3, queries, 34), "k": normal(1, 1, keys, 34, seed=1), "v": normal(1, 1, keys, 34, seed=2)}
        for queries, keys in [(1, 3), (1, 530), (5, 70)]
    ]
    check_in_node(parse(text, 24), all_feeds, tmp_path)


@pytest.mark.parametrize("zero", [np.uint8(3), np.int8(-5), np.uint16(0), np.int16(7)])
def test_quantizing_rounds_ties_to_even_and_saturates(zero, tmp_path):
    model = parse("g (float[N] x) => (y) { y = QuantizeLinear(x, step, zero) }", step=np.float32(1), zero=zero)
    halves = np.float32([*np.arange(-9, 9), -65531, 65529, 131067]) / 2
    x = np.concatenate([halves, np.nextafter(halves, np.inf), np.nextafter(halves, -np.inf), np.float32([-1e30, 1e30])])
    installed_package(model, tmp_path)
    ((y,),) = answers_in_node(tmp_path, [{"x": x}])
    limits = np.iinfo(zero.dtype)
    np.testing.assert_array_equal(y, np.clip(np.rint(x) + zero, limits.min, limits.max))


def test_branches_loops_and_sizes_from_data(tmp_path):
    model = parse(BRANCH_IN_LOOP, zero=np.float32(0), three=normal(3))
    check_in_node(model, [{"count": np.array(n), "x": normal(size)} for n, size in [(5, 2), (0, 4), (40, 7)]], tmp_path)


def test_the_widest_numbers_survive_in_a_tape(tmp_path):
    text = """g (float[N] x) => (float[?] y, int64[1] far) {
        size = Shape(x) far = Sub(size, large) start = Add(far, nearly) y = Slice(x, start, end, zero, back)
    }"""
    numbers = {"large": 2**52, "nearly": 2**52 - 2, "end": -(2**63), "zero": 0, "back": -1}
    model = parse(text, **{name: np.int64([number]) for name, number in numbers.items()})
    installed_package(model, tmp_path)
    ((y, far),) = answers_in_node(tmp_path, [{"x": np.float32([1, 2, 3, 4])}])
    assert (y.tolist(), far.tolist()) == ([3, 2, 1], [4 - 2**52])


def test_each_session_and_run_draws_anew(tmp_path):
    installed_package(parse("g (float[N] x) => (y) { y = RandomNormalLike(x) }"), tmp_path)
    draws = [answers_in_node(tmp_path, [{"x": normal(1)}] * 2) for _ in range(2)]
    assert len(np.unique(draws)) == 4


def test_names_and_strings_stay_text(tmp_path):
    odd = ['*/ ${process.exit(1)}`\n"</script>', "__proto__", "\ufeffé\U0001f600\u2028%s\\"]
    model = parse("""g (string[N] x) => (y) { y = ai.onnx.ml.LabelEncoder <default_string = "?"> (x) }""")
    (node,) = model.graph.node
    pairs = [("keys_strings", odd), ("values_strings", odd[::-1])]
    node.attribute.extend(onnx.helper.make_attribute(*pair) for pair in pairs)
    model.graph.input[0].name = node.input[0] = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = odd[0]
    model.graph.output[0].name = node.output[0] = odd[1]
    check_in_node(model, [{odd[0]: np.array([*odd, "other", ""], object)}], tmp_path)
    types = (tmp_path / "node_modules/shipped/model.d.ts").read_text()
    assert '  "*/ ${process.exit(1)}`\\n\\"</script>": Tensor<"string">;\n' in types
    script = r"""
        const session = await InferenceSession.create();
        const run = (text) => session.run({ [given]: new Tensor("string", [text]) });
        await assert.rejects(run(null), /Element 0 .* is not a string/s);
        await assert.rejects(run("__proto__\0 and more"), /U\+0000/);
    """
    in_node(tmp_path, script, odd[0])


def test_errors_name_their_cause_and_the_session_goes_on(layer):
    script = r"""
        const session = await InferenceSession.create();
        const before = await session.run(feeds);
        for (const [change, name, message] of [
          [{ x: undefined }, "FeedError", /'x' expects float32\[N, 64\], and no value/],
          [{ x: new Float32Array(64) }, "FeedError", /no Tensor/],
          [{ x: new Tensor(new Float64Array(64), [1, 64]) }, "FeedError", /got float64\[1, 64\]/],
          [{ x: new Tensor(new Float32Array(64)) }, "FeedError", /got float32\[64\]/],
          [{ x: new Tensor(new Float32Array(630), [1, 630]) }, "FeedError", /dimension 1 must be 64, not 630\./],
          [{ x: { type: "float32", data: new Float32Array(3), dims: [9, 64] } }, "FeedError", /take 576 elements/],
          [{ X: feeds.x }, "FeedError", /no input 'X'/],
          [{ i: new Tensor("int64", [2]) }, "RunError", /'pick' failed: an index/],
          // The bytes of the second would wrap around to a few in 32 bits.
          [{ size: new Tensor("int64", [2 ** 30 - 9]) }, "RunError", /no memory for \d{10} bytes/],
          [{ size: new Tensor("int64", [2 ** 30 + 9]) }, "RunError", /no memory/],
        ]) {
          await assert.rejects(session.run({ ...feeds, ...change }), { name, message });
          assert.deepEqual(await session.run(feeds), before);
        }
        await assert.rejects(session.run(feeds, ["w"]), /no output 'w'/);
        for (const args of [["int8", [300]], ["float32", [null]], ["int64", [0.5]], ["float32", [1], [2]], [[1]]]) {
          assert.throws(() => new Tensor(...args), FeedError);
        }
        await session.release();
        await assert.rejects(session.run(feeds), /released/);
    """
    in_node(layer, FEEDS + script)


def test_a_division_by_zero_is_named(tmp_path):
    installed_package(parse("g (int32[N] a, int32[N] b) => (y) { y = Div(a, b) }"), tmp_path)
    script = """
        const session = await InferenceSession.create();
        const run = (b) => session.run({ a: new Tensor("int32", [7]), b: new Tensor("int32", [b]) });
        await assert.rejects(run(0), { name: "RunError", message: /Div .* an integer is divided by zero/ });
        answer([...(await run(2)).y.data]);
    """
    assert in_node(tmp_path, script) == [3]


def test_only_the_outputs_asked_for_are_computed(layer):
    script = """
        const session = await InferenceSession.create();
        feeds.i = new Tensor("int64", [99]);
        const { y, ...others } = await session.run(feeds, ["y"]);
        assert.deepEqual(others, {});
        const room = new Tensor(new Float32Array(96), [2, 48]);
        assert.equal((await session.run(feeds, { y: room })).y, room);
        assert.deepEqual(room, y);
        answer([...y.data]);
    """
    np.testing.assert_allclose(in_node(layer, FEEDS + script), np.tile(WEIGHTS.sum(0), 2), atol=1e-4)


def test_many_runs_take_no_more_memory(layer):
    script = """
        const { instantiate } = WebAssembly;
        let instance;
        WebAssembly.instantiate = async (...args) => (instance = await instantiate(...args));
        const session = await InferenceSession.create();
        const sizes = new Set();
        for (let turn = 0; turn < 3000; turn++) {
          await session.run({ ...feeds, size: new Tensor("int64", [1000 * (turn % 7)]) });
          if (turn > 50) sizes.add(instance.exports.memory.buffer.byteLength);
        }
        assert.equal(sizes.size, 1);
    """
    in_node(layer, FEEDS + script)


def test_files_come_as_bytes_paths_or_urls_and_are_checked(layer, tmp_path):
    other = installed_package(parse("g (float[N, 64] x) => (y) { y = MatMul(x, w) }", w=-WEIGHTS), tmp_path)
    script = r"""
        const folder = "node_modules/shipped";
        const [code, weights] = ["simd128.wasm", "weights.bin"].map((name) => readFileSync(`${folder}/${name}`));
        const expected = await (await InferenceSession.create({ code, weights })).run(feeds);
        const steps = [];
        for (const options of [
          { code: new WebAssembly.Module(code), weights: Uint8Array.from(weights).buffer },
          { code: `${folder}/simd128.wasm` },
          {
            code: new URL(`${given.url}/${folder}/simd128.wasm`),
            weights: `${given.url}/${folder}/weights.bin`,
            onProgress: (step) => steps.push(step),
          },
        ]) {
          assert.deepEqual(await (await InferenceSession.create(options)).run(feeds), expected);
        }
        assert.deepEqual(steps.at(-1), { loaded: code.length + weights.length, total: code.length + weights.length });
        for (const [options, message] of [
          [{ weights: "none.bin" }, /Cannot load the weights at none.bin: ENOENT/],
          [{ weights: `${given.url}/none.bin` }, /the server answered 404/],
          [{ weights: `${given.url}/` }, /answered with a page/],
          [{ weights: weights.subarray(1) }, /cut short/],
          [{ weights: `${given.other}/weights.bin` }, /not the one that came in this package/],
          [{ code: `${given.other}/simd128.wasm` }, /not the one that came in this package/],
          [{ code: weights }, /Cannot use the code/],
          ["model.onnx", /The package holds the model/],
        ]) {
          await assert.rejects(InferenceSession.create(options), { name: "OnnxLoomError", message });
        }
        WebAssembly.validate = () => false;
        await assert.rejects(InferenceSession.create(), /needs WebAssembly with SIMD/);
    """
    with served(layer) as url:
        in_node(layer, FEEDS + script, {"url": url, "other": str(other)})


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_a_page_and_its_worker_run_the_relaxed_level(layer, tmp_path):
    run = f"""
        import {{ InferenceSession, Tensor }} from "./node_modules/shipped/index.js";
        {FEEDS}
        export const y = [...(await (await InferenceSession.create()).run(feeds)).y.data];
    """
    (layer / "run.js").write_text(run)
    (layer / "worker.js").write_text('import { y } from "./run.js"; postMessage(y);')
    (layer / "index.html").write_text('<script type="module" src="run.js"></script>')
    in_worker = """new Promise((done, fail) => {
        Object.assign(new Worker("worker.js", { type: "module" }), { onmessage: (m) => done(m.data), onerror: fail });
    })"""
    with served(layer) as url, closing(Browser(tmp_path)) as browser:
        browser.visit(f"{url}/index.html")
        answers = browser.value("import('./run.js').then(({ y }) => y)"), browser.value(in_worker)
        fetched = browser.value("performance.getEntriesByType('resource').map(({ name }) => name)")
    np.testing.assert_allclose(answers, np.tile(WEIGHTS.sum(0), (2, 2)), atol=1e-4)
    assert [name.rpartition("/")[2] for name in fetched if name.endswith(".wasm")] == ["relaxed.wasm"]


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_the_example_page_scores_as_its_fields_change(tmp_path):
    def check_shown():
        wine = browser.value("Object.fromEntries(new FormData(document.forms[0]))")
        label, *chances = onnxloom.score(ROOT / "examples" / "wine.onnx", wine).values()
        browser.wait_for("#answer", label)
        assert browser.value("[...document.querySelectorAll('meter')].map((bar) => bar.value)") == pytest.approx(
            chances
        )
        return chances

    runpy.run_path(str(ROOT / "examples" / "wine_page.py"))["build"](tmp_path / "page")
    with served(tmp_path / "page") as url, closing(Browser(tmp_path)) as browser:
        browser.visit(f"{url}/index.html").wait_for("#answer", "class_")
        before = check_shown()
        browser.click("input[name=proline]")
        browser.press(*["ArrowLeft"] * 45)
        assert check_shown() != before


def test_the_manuals_snippet(tmp_path, monkeypatch):
    manual = (ROOT / "docs" / "deploying.md").read_text("utf-8")
    command, script = (re.search(rf"```{kind}\n(.*?)```", manual, re.DOTALL)[1] for kind in ("sh elsewhere", "js"))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(build_app(), shlex.split(command.splitlines()[0])[1:])
    unpacked(result.output.strip(), tmp_path / "node_modules" / "wine")
    (tmp_path / "snippet.mjs").write_text(script, "utf-8")
    printed = subprocess.check_output([NODE, "snippet.mjs"], text=True)
    assert printed.strip() == re.search(r"console\.log.*// (.*)", script)[1]
