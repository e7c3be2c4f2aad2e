"""Runs the nybble command as a user does. NYBBLE names the program. Needs only Python itself."""

import json
import os
import random
import re
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

UNTIMED = ("--device=cpu", "--iterations=0")
BRIEFLY_TIMED = ("--iterations=1", "--rotate=1")


def nybble(*arguments, **environment):
    return subprocess.run(
        [os.environ["NYBBLE"], *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )


def floats(values):
    return struct.pack(f"<{len(values)}f", *values)


def write_safetensors(path, tensors):
    """Writes float32 tensors, given as {name: (shape, values)}."""
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        offsets = [len(data), len(data) + 4 * len(values)]
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += floats(values)
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_npy(path, shape, values):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}, }}\n".encode()
    path.write_bytes(
        b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + floats(values)
    )


def write_q8_0_ones(path, name, rows, cols):
    header = struct.pack(f"<4sIQQQ{len(name)}s", b"GGUF", 3, 1, 0, len(name), name)
    header += struct.pack("<IQQIQ", 2, cols, rows, 8, 0)
    blocks = (struct.pack("<e", 1) + b"\1" * 32) * (rows * cols // 32)
    path.write_bytes(header + bytes(-len(header) % 32) + blocks)


def published_layers():
    folder = os.environ.get("NYBBLE_TEST_DATA")
    return sorted(path.parent for path in Path(folder).glob("*/expected.npy")) if folder else []


class CommandTest(unittest.TestCase):
    def report(self, *arguments, status=0, **environment):
        result = nybble(*arguments, "--json", **environment)
        self.assertEqual(result.returncode, status, result.stdout + result.stderr)
        return json.loads(result.stdout)

    def assert_refused(self, arguments, *causes):
        result = nybble(*arguments)
        self.assertEqual(result.returncode, 2, result.stdout + result.stderr)
        for cause in causes:
            self.assertIn(cause, result.stderr)

    def assert_published_layers_pass(self, device, **environment):
        for folder in published_layers():
            with self.subTest(folder=folder.name, **environment):
                report = self.report(
                    "check",
                    next(folder.glob("*.gguf"), folder),
                    f"--expected={folder / 'expected.npy'}",
                    f"--device={device}",
                    "--iterations=0",
                    **environment,
                )
                (layer,) = report["layers"]
                self.assertEqual(layer["expected_error"], 0)
                self.assertTrue(layer["kernel"].startswith(f"{device}/{report['path']}/"))


class Usage(CommandTest):
    def test_info_lists_the_cpu_and_its_kernels(self):
        info = self.report("info")
        self.assertEqual(info["devices"][0]["device"], "cpu")
        self.assertIn(info["devices"][0]["path"], info["cpu_paths"])
        self.assertIn(info["kernels"][0]["kernel"], nybble("info").stdout)
        self.assertEqual(nybble("--version").stdout, f"nybble {info['version']}\n")

    def test_help_succeeds_and_no_command_does_not(self):
        self.assertEqual(nybble("gemm", "--help").returncode, 0)
        self.assert_refused([], "gemm", "bench", "check")

    @unittest.skipUnless(Path("/dev/full").exists(), "no device that is always full")
    def test_a_report_that_cannot_be_written_is_no_success(self):
        with Path("/dev/full").open("w") as full:
            command = [os.environ["NYBBLE"], "info", "--json"]
            result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, check=False)
        self.assertEqual(result.returncode, 2)
        self.assertIn(b"standard output", result.stderr)

    def test_bad_input_is_named(self):
        for command, *causes in [
            ("multiply", "multiply"),
            ("gemm --b int7", "int7"),
            ("gemm --a f64", "--a", "f64"),
            ("gemm --a fp8-block", "--a", "fp8-block", "fp8-g128"),
            ("gemm --a int4-g128", "--a", "int4-g128"),
            ("gemm --d nf4", "--d", "nf4"),
            ("gemm --m -1", "--m", "-1"),
            ("gemm --n 0", "--n"),
            ("gemm --k many", "--k", "many"),
            ("gemm --groups 0", "--groups"),
            ("gemm --alpha nan", "--alpha", "nan"),
            ("gemm --precision rough", "rough", "exact"),
            ("gemm --activation tanh", "tanh", "silu"),
            ("gemm --threads -2", "-2"),
            ("gemm --device tpu", "tpu"),
            ("gemm --device cuda:99", "cuda:99"),
            ("gemm --n 33 --k 128 --gated --iterations 0", "33"),
            ("gemm --n 1073741824 --k 1073741824 --iterations 0", "allocate"),
            ("gemm --b q4_k --quantize --n 32 --k 256 --iterations 0", "q4_k"),
            ("bench --shapes 64by64 --iterations 0", "64by64", "NxK"),
            ("bench --models gpt-9", "gpt-9", "llama-3-8b"),
            ("bench --formats int4,int7 --iterations 0", "int7"),
            ("tune --device cpu", "nothing to tune on cpu"),
            ("tune --shapes 64by64", "64by64", "NxK"),
            ("tune no-such-folder", "no-such-folder"),
            ("check", "path"),
            ("check no-such-folder", "no-such-folder"),
        ]:
            with self.subTest(command):
                self.assert_refused(command.split(), *causes)


class Gemm(CommandTest):
    def gemm(self, flags, **environment):
        return self.report("gemm", "--n=70", "--k=256", *UNTIMED, *flags.split(), **environment)

    def test_products_are_within_their_bounds(self):
        for flags, bound in [
            ("--m=5", 1e-5),
            ("--m=5 --a=f16 --b=NVFP4", 6e-4),
            ("--m=5 --a=bf16 --d=f32 --b=q6_k --batch-invariant", 4e-3),
            ("--m=1500 --beta=1 --threads=3", 1e-5),
            ("--m=5 --precision=fast", 1e-2),
            ("--m=5 --a=mxfp8 --d=f32 --plain-scales", 1e-5),
            ("--m=5 --rms-norm --gated --activation=clamped_swiglu", 2e-5),
            ("--m=5 --groups=3 --alpha=0.5 --beta=2 --c=bf16 --bias --activation=gelu", 1e-5),
            ("--m=9 --gated --activation=silu", 2e-5),
        ]:
            with self.subTest(flags):
                report = self.gemm(flags)
                self.assertTrue(0 < report["rel_error"] <= bound, report)
                self.assertIs(report["passed"], True)
                self.assertEqual(report["error_bound"], bound)
                self.assertEqual((report["repeatable"], report["us"]), (None, None))

    def test_a_group_is_named_as_it_runs(self):
        for flags, kind in [([], "a group"), (["--device-group"], "a device group")]:
            command = ("gemm", "--groups=3", "--m=2", "--n=64", "--k=64", *flags, *UNTIMED)
            kernel = self.report(*command)["kernel"]
            (line,) = nybble(*command, NYBBLE_VERBOSE="1").stderr.splitlines()
            self.assertRegex(line, f"^nybble: {kind} of 3, .* M=2 N=64 K=64: {kernel}$")

    def test_no_rows_is_no_error(self):
        self.assertEqual(self.gemm("--m=0")["kernel"], "none")

    def test_a_forced_path_shows_in_the_kernel(self):
        self.assertRegex(self.gemm("", NYBBLE_CPU_ISA="generic")["kernel"], "^cpu/generic/")

    def test_an_output_that_overflows_fails_the_check(self):
        report = self.report("gemm", "--n=64", "--d=f16", "--alpha=1e9", *UNTIMED, status=1)
        self.assertIs(report["passed"], False)

    def test_more_bits_lose_less_in_quantizing(self):
        self.assertTrue(0.08 < self.gemm("--quantize --b=int4-g128")["quantization_error"] < 0.14)
        self.assertTrue(0.004 < self.gemm("--quantize --b=int8-g128")["quantization_error"] < 0.01)

    def test_a_group_reports_its_worst_rounding(self):
        reports = [self.gemm(f"--quantize --m=1 --groups={count}") for count in range(1, 7)]
        errors = [report["quantization_error"] for report in reports]
        self.assertEqual(errors, sorted(errors))

    def test_rates_and_limit_follow_from_the_times(self):
        report = self.report("gemm", "--m=2", "--n=64", "--k=256", "--device=cpu", *BRIEFLY_TIMED)
        self.assertIs(report["repeatable"], True)
        operations, weight_bytes = 2 * 2 * 64 * 256, 64 * (128 + 2 * 2)
        self.assertAlmostEqual(report["gop_per_s"] * report["us"] * 1e3, operations)
        self.assertAlmostEqual(report["gb_per_s"] * report["us"] * 1e3, weight_bytes)
        self.assertAlmostEqual(
            report["limit_us"] * 1e3,
            max(
                weight_bytes / report["ceiling_gb_per_s"], operations / report["ceiling_gop_per_s"]
            ),
        )


class BlockScaled(CommandTest):
    """CUTLASS's example 79, on the best device."""

    def passing(self, flags):
        report = self.report("gemm", "--rotate=0", *flags.split())
        self.assertIs(report["passed"], True, flags)
        return report

    def test_the_four_examples(self):
        for flags, types in [
            ("--a nvfp4 --b nvfp4 --d bf16", "nvfp4 nvfp4 bf16"),
            ("--d nvfp4 --d-scale ue8m0 --norm-constant 2", "nvfp4 nvfp4 mxfp4-g16"),
            ("--a mxfp8 --b mxfp6", "mxfp8 mxfp6 bf16"),
            ("--d nvfp4 --c f16 --groups 10 --device-group", "nvfp4 nvfp4 nvfp4"),
        ]:
            for unpacked in ("", "--unpacked"):
                report = self.passing(f"{flags} {unpacked} --iterations=0")
                self.assertEqual([report[key] for key in "abd"], types.split())
                self.assertEqual(report["m"], None if "groups" in flags else 1024)

    def test_the_twelve_grouped_configurations(self):
        for flags in [
            "--groups=10 --iterations=0",
            "--groups=50 --iterations=0",
            "--groups=10 --alpha=0.5 --beta=0.5 --iterations=0",
            "--groups=50 --alpha=1.5 --beta=2.0 --iterations=0",
            "--groups=10 --beta=0.5 --iterations=1",
            "--groups=10 --alpha=1.5 --iterations=1",
            "--groups=10 --m=2048 --n=5120 --k=8192 --iterations=0",
            "--groups=51 --m=2048 --n=512 --k=512 --iterations=0",
            "--groups=10 --m=256 --n=128 --iterations=0",
            "--groups=50 --m=128 --n=128 --iterations=0",
            "--groups=10 --iterations=10",
            "--groups=50 --iterations=10",
        ]:
            self.passing(f"--d nvfp4 --c f16 {flags}")


class Bench(CommandTest):
    def test_every_combination_is_a_point(self):
        flags = "--formats=int8,mxfp4 --shapes=64x128,33X256 --m=1,7 --precision=exact,fast"
        report = self.report("bench", *flags.split(), *UNTIMED)
        points = {(p["b"], p["n"], p["k"], p["m"], p["precision"]) for p in report["points"]}
        self.assertEqual(len(points), 16)
        self.assertIn(("mxfp4", 33, 256, 7, "fast"), points)
        self.assertEqual(report["layers"], [])
        self.assertEqual(nybble("bench", *flags.split(), *UNTIMED).stdout.count(" ok "), 16)

    def test_a_layer_is_the_sum_of_its_shapes(self):
        report = self.report("bench", "--models=SmolLM2-135M", "--m=1", *BRIEFLY_TIMED)
        shapes = [(point["n"], point["k"]) for point in report["points"]]
        self.assertEqual(shapes, [(960, 576), (576, 576), (3072, 576), (576, 1536)])
        (layer,) = report["layers"]
        for key in ("us", "limit_us"):
            self.assertAlmostEqual(layer[key], sum(point[key] for point in report["points"]))

    def test_one_wrong_point_fails_the_run(self):
        flags = ("--shapes=64x128", "--m=1", "--d=f16", "--alpha=1e9")
        self.assertIs(self.report("bench", *flags, *UNTIMED, status=1)["passed"], False)


class Check(CommandTest):
    UP = "model.layers.0.mlp.up_proj"
    SHAPE = (16, 64)

    def setUp(self):
        folder = tempfile.TemporaryDirectory(prefix="mödel ")
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.model = self.folder / "model.safetensors"
        self.expected = self.folder / "expected.npy"
        # Whole numbers with -8 in each block, which q4_0 holds without loss.
        draw = random.Random(1)
        self.weights = [draw.randint(-7, 7) if i % 32 else -8 for i in range(16 * 64)]
        names = (self.UP, "model.layers.0.mlp.down_proj", "model.embed_tokens")
        tensors = {f"{name}.weight": (self.SHAPE, self.weights) for name in names}
        write_safetensors(self.model, tensors)

    def compare(self):
        flags = ("--layer=up_proj", "--format=q4_0", f"--expected={self.expected}")
        return ("check", self.folder, *flags, *UNTIMED)

    def test_a_float_model_has_its_projections_quantized(self):
        layers = self.report("check", self.folder, *BRIEFLY_TIMED)["layers"]
        self.assertEqual(
            [layer["name"].split(".")[-1] for layer in layers], ["down_proj", "up_proj"]
        )
        for layer in layers:
            self.assertEqual((layer["format"], layer["n"], layer["k"]), ("int4-g128", 16, 64))
            self.assertGreater(layer["us"], 0)

    def test_one_differing_weight_fails_the_comparison(self):
        write_npy(self.expected, self.SHAPE, self.weights)
        self.assertEqual(self.report(*self.compare())["layers"][0]["expected_error"], 0)
        self.assertIn(" equals ", nybble(*self.compare()).stdout)
        write_npy(self.expected, self.SHAPE, [*self.weights[:-1], self.weights[-1] + 1e-3])
        report = self.report(*self.compare(), status=1)
        self.assertEqual((report["passed"], report["layers"][0]["passed"]), (False, False))

    def test_a_bad_expected_file_is_named(self):
        self.assert_refused(self.compare(), "expected.npy", "opened")
        self.expected.write_text("1, 2, 3")
        self.assert_refused(self.compare(), "expected.npy", "not a .npy file")
        write_npy(self.expected, (64, 16), self.weights)
        self.assert_refused(self.compare(), "(64,16)", "(16,64)")
        write_npy(self.expected, self.SHAPE, self.weights[1:])
        self.assert_refused(self.compare(), "cut off")
        self.assert_refused(("check", self.folder, f"--expected={self.expected}"), "--layer")

    def test_nothing_to_check_is_no_success(self):
        self.assert_refused(("check", self.folder, "--layer=attention"), "attention")

    def test_a_cut_off_model_is_named(self):
        self.model.write_bytes(self.model.read_bytes()[:-1])
        self.assert_refused(("check", self.folder), "model.safetensors")

    def test_a_layer_that_cannot_be_quantized_is_named(self):
        write_safetensors(self.model, {f"{self.UP}.weight": ((1, 32), [float("nan")] * 32)})
        self.assert_refused(("check", self.folder, *UNTIMED), self.UP)

    def test_names_from_the_file_stay_text(self):
        name = 'a"\x1b[2J\u009b\nb'
        write_safetensors(self.model, {f"{name}.weight": (self.SHAPE, self.weights)})
        self.assertEqual(self.report("check", self.model, *UNTIMED)["layers"][0]["name"], name)
        self.assertIn(r'a"\x1b[2J\xc2\x9b\x0ab', nybble("check", self.model, *UNTIMED).stdout)


class Pages(CommandTest):
    """Each nybble command in the docs, on a small model and at small sizes."""

    def commands(self):
        for page in sorted((Path(__file__).parents[2] / "docs").glob("*.md")):
            code = "".join(re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
            yield from re.findall(r"^(?:\w+=\w+ )?nybble ([^#\n]+)", code.replace("\\\n", ""), re.M)

    def shrunk(self, command):
        verb, *words = command.split()
        imposed = {
            "gemm": (*UNTIMED, "--m=2", "--n=64", "--k=256"),
            "bench": (*UNTIMED, "--m=2", "--models=smollm2-135m"),
            "check": UNTIMED,
            "tune": ("--device=cpu",),
        }.get(verb, ())
        for flag in (option.split("=")[0] for option in imposed):
            if flag in words:
                del words[words.index(flag) : words.index(flag) + 2]
        return [verb, *words, *imposed]

    def test_they_run(self):
        commands = list(self.commands())
        self.assertGreater(len(commands), 10)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            paths = {
                "path/to/model": folder,
                "path/to/float-model": folder,
                "path/to/result": folder / "result",
                "model.gguf": folder / "model.gguf",
                "down.npy": folder / "down.npy",
            }
            ones = [1.0] * 32 * 128
            tensors = {"model.layers.0.mlp.down_proj.weight": ((32, 128), ones)}
            write_safetensors(folder / "model.safetensors", tensors)
            (folder / "config.json").write_text("{}")
            write_q8_0_ones(paths["model.gguf"], b"blk.0.ffn_down.weight", 32, 128)
            write_npy(paths["down.npy"], (32, 128), ones)
            for command in commands:
                with self.subTest(command):
                    words = [paths.get(word, word) for word in self.shrunk(command)]
                    if words[0] == "tune":
                        self.assert_refused(words, "nothing to tune on cpu")
                    else:
                        result = nybble(*words)
                        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)


@unittest.skipUnless(published_layers(), "NYBBLE_TEST_DATA names no folder of published layers")
class PublishedLayers(CommandTest):
    def test_they_decode_and_multiply_right(self):
        self.assert_published_layers_pass("cpu")
        self.assert_published_layers_pass("cpu", NYBBLE_CPU_ISA="generic")


class OnGpu(CommandTest):
    def setUp(self):
        if self.report("info")["best_device"] == "cpu":
            self.skipTest("no GPU")

    def test_the_gpu_is_the_default_and_is_timed_in_a_graph(self):
        report = self.report("bench", "--shapes=1024x1024", "--m=1,1100", *BRIEFLY_TIMED)
        self.assertEqual((report["device"], report["a"]), ("cuda:0", "bf16"))
        for point in report["points"]:
            self.assertGreater(min(point["us"], point["unfused_us"], point["limit_us"]), 0)
            self.assertEqual(point["peer_us"] is None, report["peer"] is None)

    def test_the_ceiling_is_that_of_the_codes_that_are_multiplied(self):
        shape = ("--m=2048", "--n=4096", "--k=4096", *BRIEFLY_TIMED)
        fp8 = self.report("gemm", "--a=fp8", "--unpacked", *shape)
        if fp8["peer"] is None:
            self.skipTest("without cuBLAS no peak is measured")
        ratio = fp8["ceiling_gop_per_s"] / self.report("gemm", *shape)["ceiling_gop_per_s"]
        self.assertEqual(round(ratio), 2 if "fp8" in fp8["kernel"] else 1)

    def test_a_later_process_uses_what_tune_found_and_survives_its_loss(self):
        with tempfile.TemporaryDirectory() as folder:
            shape = ("--shapes=1024x2048", "--m=3,70")
            tuned = self.report("tune", *shape, NYBBLE_CACHE_DIR=folder)

            def kernels():
                report = self.report("bench", *shape, "--iterations=0", NYBBLE_CACHE_DIR=folder)
                return [point["kernel"] for point in report["points"]]

            self.assertEqual(kernels(), [point["kernel"] for point in tuned["points"]])
            Path(tuned["cache"]).write_bytes(random.Random(1).randbytes(999))
            self.assertEqual(kernels(), [point["untuned_kernel"] for point in tuned["points"]])

    def test_tune_takes_a_checkpoints_shapes_alone_and_joined(self):
        with tempfile.TemporaryDirectory() as folder:
            rows = {"self_attn.q_proj": 64, "self_attn.k_proj": 32, "self_attn.v_proj": 32}
            tensors = {
                f"model.layers.{block}.{name}.weight": ((n, 256), [1.0] * n * 256)
                for block in range(2)
                for name, n in rows.items()
            }
            write_safetensors(Path(folder) / "model.safetensors", tensors)
            report = self.report("tune", folder, "--m=1", NYBBLE_CACHE_DIR=folder)
            self.assertEqual(sorted(point["n"] for point in report["points"]), [32, 64, 128])

    def test_published_layers_multiply_right(self):
        self.assert_published_layers_pass("cuda")


if __name__ == "__main__":
    unittest.main()
